# The 100-epoch ResNet-50 setting of Chen et al. (2020). docs/reference/methods.md says what still
# differs.
defaults: [_base, ../_views/strong]
method: simclr
backbone: {zero_init_residual: true}
method_kwargs:
  proj_hidden_dim: 2048
  proj_output_dim: 128
  proj_last_batchnorm: true
  joint_batchnorm: true
  scale_loss: 2.0
  temperature: 0.1
optimizer:
  name: lars
  global_batch_size: 4096
  lr: 0.3
  weight_decay: 1e-6
  kwargs: {eta: 0.001, eps: 0, exclude_bias_n_norm: true, decay_in_norm: true, lr_in_momentum: true}
scheduler: {warmup_start_lr: 0}
