# The 100-epoch setting of Grill et al. (2020).
defaults: [_base, ../_methods/byol, ../_views/asymmetric]
optimizer:
  name: lars
  global_batch_size: 4096
  lr: 0.45
  weight_decay: 1e-6
  kwargs: {eta: 0.001, exclude_bias_n_norm: true}
