# The ViT-L/16 setting of Oquab et al. (2024) for ImageNet-1k. Their epochs of 1,250 steps are two of
# ours, and their learning rate of 0.004 for 1,024 images is 0.002 for 256.
defaults: [_base, ../_views/dinov2]
method: dinov2
backbone:
  name: vit_large
  kwargs:
    drop_path_rate: 0.3
    drop_path_uniform: true
    init_values: 1e-5
    reg_tokens: 0
    position_resizing: offset
method_kwargs:
  proj_hidden_dim: 2048
  proj_output_dim: 256
  num_prototypes: 65536
  num_layers: 3
  use_bn_in_head: false
  norm_last_layer: false
  separate_heads: false
  centering: mean
  teacher_temperature: 0.07
  warmup_teacher_temperature_epochs: 60
  freeze_last_layer: 2
  freeze_by: learning_rate
  clip_by: module
  koleo_group_size: 64
  koleo_eps_on: distance
momentum: {base_tau: 0.992, network: teacher}
optimizer:
  global_batch_size: 2048
  lr: 0.002
  lr_scaling: sqrt
  layer_decay: 0.9
  layer_decay_style: beit
  weight_decay: 0.04
  final_weight_decay: 0.4
  decay_tokens: true
scheduler:
  warmup_epochs: 20
  warmup_start_lr: 0
  warmup_includes_peak: true
  min_lr: 1e-6
  scale_min_lr: true
max_epochs: 200
