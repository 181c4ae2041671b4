# The 100-epoch setting of Chen et al. (2020).
defaults: [_base, ../_views/strong]
method: simclr
method_kwargs: {proj_hidden_dim: 2048, proj_output_dim: 128, temperature: 0.1}
optimizer:
  name: lars
  global_batch_size: 4096
  lr: 0.3
  weight_decay: 1e-6
  kwargs: {eta: 0.001, exclude_bias_n_norm: true}
