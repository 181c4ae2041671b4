# The 100-epoch ViT-S/16 setting of Caron et al. (2021): the defaults of their code, on 8 GPUs.
defaults: [_base, ../_views/multicrop]
method: dino
backbone:
  name: vit_small
  kwargs: {drop_path_rate: 0.1, position_resizing: offset, class_token_std: 0.02}
method_kwargs:
  proj_output_dim: 256
  num_prototypes: 65536
  num_layers: 3
  use_bn_in_head: false
  teacher_temperature: 0.04
  warmup_teacher_temperature_epochs: 0
  teacher_temperature_interval: epoch
  freeze_last_layer: 1
  clip_grad: 3.0
momentum: {base_tau: 0.996, network: teacher}
optimizer:
  name: adamw
  global_batch_size: 512
  lr: 5e-4
  weight_decay: 0.04
  final_weight_decay: 0.4
  decay_tokens: true
scheduler: {warmup_start_lr: 0, warmup_includes_peak: true, min_lr: 1e-6}
