# The 800-epoch ViT-S/16 setting of Zhou et al. (2022).
defaults: [_base, ../_views/ibot]
method: ibot
backbone:
  name: vit_small
  kwargs: {drop_path_rate: 0.1, position_resizing: offset, class_token_std: 0.02}
method_kwargs:
  proj_hidden_dim: 2048
  proj_output_dim: 256
  num_prototypes: 8192
  num_layers: 3
  use_bn_in_head: false
  norm_last_layer: false
  teacher_temperature: 0.07
  teacher_patch_temperature: 0.07
  warmup_teacher_temperature_epochs: 30
  teacher_temperature_interval: epoch
  center_all_patches: true
  freeze_last_layer: 1
momentum: {base_tau: 0.996, network: teacher}
optimizer:
  global_batch_size: 1024
  lr: 5e-4
  weight_decay: 0.04
  final_weight_decay: 0.4
  decay_tokens: true
scheduler: {warmup_start_lr: 0, warmup_includes_peak: true, min_lr: 1e-6}
max_epochs: 800
