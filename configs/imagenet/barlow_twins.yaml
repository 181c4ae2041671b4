# The 1000-epoch ResNet-50 setting of Zbontar et al. (2021). Their code divides the gradient by the
# number of GPUs, which was 16, and scale_loss does the same here on any number.
defaults: [_base, ../_views/asymmetric]
method: barlow_twins
backbone: {zero_init_residual: true}
method_kwargs: {proj_hidden_dim: 8192, proj_output_dim: 8192, lamb: 0.0051, scale_loss: 0.0625}
optimizer:
  name: lars
  global_batch_size: 2048
  lr: 0.2
  bias_lr_factor: 0.024  # a learning rate of 0.0048
  weight_decay: 1e-6
  kwargs: {eta: 0.001, eps: 0, exclude_bias_n_norm: true, decay_in_norm: true}
scheduler: {warmup_start_lr: 0, min_lr: 0.0016, scale_min_lr: true}  # a thousandth of the peak
max_epochs: 1000
