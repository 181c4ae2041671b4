# The 100-epoch ResNet-50 setting of Grill et al. (2020). docs/reference/methods.md says what still
# differs.
defaults: [_base, ../_methods/byol, ../_views/asymmetric]
backbone: {zero_init_residual: true}
method_kwargs: {last_bias: false}
optimizer:
  name: lars
  global_batch_size: 4096
  lr: 0.45
  weight_decay: 1e-6
  kwargs: {eta: 0.001, eps: 0, exclude_bias_n_norm: true, decay_in_norm: true}
scheduler: {warmup_start_lr: 0}
