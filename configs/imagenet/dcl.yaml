# The 200-epoch ResNet-50 setting of Yeh et al. (2022), with a batch of 256.
defaults: [_base, ../_views/strong]
method: dcl
method_kwargs: {proj_hidden_dim: 2048, proj_output_dim: 128, temperature: 0.1}
optimizer:
  name: lars
  global_batch_size: 256
  lr: 1.2
  lr_scaling: sqrt
  weight_decay: 1e-6
  kwargs: {eta: 0.001, eps: 0, exclude_bias_n_norm: true, decay_in_norm: true}
max_epochs: 200
