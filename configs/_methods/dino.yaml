method: dino
method_kwargs:
  proj_hidden_dim: 2048
  proj_output_dim: 256
  num_layers: 3
  use_bn_in_head: false
  num_prototypes: 4096
  teacher_temperature: 0.07
  warmup_teacher_temperature_epochs: 0
  freeze_last_layer: 1
  clip_grad: 0
optimizer: {lr: 0.3, weight_decay: 1e-6}
momentum: {base_tau: 0.9995}
