defaults: [_base, ../_views/asymmetric_32]
name: dino-cifar10
method: dino
method_kwargs:
  num_prototypes: 4096
  teacher_temperature: 0.07
  warmup_teacher_temperature_epochs: 0
  freeze_last_layer: 1
  clip_grad: 0
momentum: {base_tau: 0.9995}
optimizer: {lr: 0.3, weight_decay: 1e-6}
