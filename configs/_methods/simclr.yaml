method: simclr
method_kwargs:
  proj_hidden_dim: 2048
  proj_output_dim: 256
  proj_batchnorm: false
  temperature: 0.2
optimizer: {lr: 0.4, weight_decay: 1e-4}
