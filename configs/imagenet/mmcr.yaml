# The 100-epoch ResNet-50 setting of Yerxa et al. (2023), with two views and a teacher.
defaults: [_base, ../_views/asymmetric]
method: mmcr
backbone: {zero_init_residual: true}
method_kwargs: {proj_hidden_dim: 8192, proj_output_dim: 512}
momentum: {base_tau: 0.99, final_tau: 0.99}
optimizer:
  name: lars
  global_batch_size: 2048
  lr: 0.6
  weight_decay: 1e-6
  kwargs: {eta: 0.001, eps: 0, exclude_bias_n_norm: true, decay_in_norm: true}
scheduler: {warmup_start_lr: 0, min_lr: 0.0048}
