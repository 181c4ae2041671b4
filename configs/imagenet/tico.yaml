# The 1000-epoch ResNet-50 setting of Zhu et al. (2022).
defaults: [_base, ../_views/asymmetric]
method: tico
method_kwargs: {proj_hidden_dim: 4096, proj_output_dim: 256, beta: 0.9, rho: 8.0}
momentum: {base_tau: 0.99, final_tau: 1.0}
optimizer:
  name: lars
  global_batch_size: 4096
  lr: 0.2
  weight_decay: 1.5e-6
  kwargs: {eta: 0.001, eps: 0, exclude_bias_n_norm: true, decay_in_norm: true}
max_epochs: 1000
