# The ViT-H/14 setting of Assran et al. (2023).
defaults: [_base]
method: ijepa
backbone: {name: vit_huge_patch14_224}
method_kwargs:
  predictor_dim: 384
  predictor_depth: 12
  predictor_num_heads: 16
  predictor_norm_eps: 1e-6
  init: authors
  mask_sampler: authors
  mask_group_size: 128
augmentations: [{rrc: {crop_min_scale: 0.3}, crop_size: 224}]
momentum: {base_tau: 0.996, schedule: linear, network: teacher}
optimizer:
  global_batch_size: 2048
  lr: 1e-3
  lr_scaling: none
  weight_decay: 0.04
  final_weight_decay: 0.4
  decay_tokens: true
scheduler: {warmup_epochs: 40, warmup_start_lr: 2e-4, min_lr: 1e-6, step_offset: 1}
max_epochs: 300
