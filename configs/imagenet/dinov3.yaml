# The ViT-L/16 setting for ImageNet-1k in the code of Siméoni et al. (2025), followed by their Gram
# anchoring for the last 3% of the steps. Their learning rate of 0.001 is 0.002 for 256 images.
defaults: [_base, ../_views/dinov2]
method: dinov3
backbone:
  name: vit_large_patch16_dinov3
  kwargs: {drop_path_rate: 0.3, drop_path_uniform: true, reg_tokens: 0}
method_kwargs:
  proj_hidden_dim: 2048
  proj_output_dim: 256
  num_prototypes: 65536
  num_layers: 3
  use_bn_in_head: false
  weight_norm: false
  teacher_temperature: 0.07
  warmup_teacher_temperature_epochs: 60
  freeze_last_layer: 2
  freeze_by: learning_rate
  clip_by: module
  koleo_group_size: 64
  koleo_eps_on: distance
  gram_start: 0.97
  gram_every: 1250
  gram_scale: 2
momentum: {base_tau: 0.992, network: teacher}
optimizer:
  global_batch_size: 2048
  lr: 0.002
  lr_scaling: sqrt
  layer_decay_style: beit
  final_weight_decay: 0.4
  decay_tokens: true
scheduler:
  warmup_epochs: 20
  warmup_start_lr: 0
  warmup_includes_peak: true
  min_lr: 1e-6
  scale_min_lr: true
max_epochs: 200
