# The 100-epoch ResNet-50 setting of Jing et al. (2022).
defaults: [_base, ../_views/asymmetric]
method: directclr
backbone: {zero_init_residual: true}
method_kwargs: {loss_share: 0.17578125, temperature: 0.1}  # 360 of 2,048 features
optimizer:
  name: lars
  global_batch_size: 4096
  lr: 0.3
  weight_decay: 1e-6
  kwargs: {eta: 0.001, eps: 0, exclude_bias_n_norm: true, decay_in_norm: true}
scheduler: {warmup_start_lr: 0, min_lr: 0.0048}
