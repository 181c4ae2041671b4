method: nnbyol
method_kwargs:
  proj_last_batchnorm: false
  proj_hidden_dim: 4096
  proj_output_dim: 256
  pred_hidden_dim: 4096
  queue_size: 65536
optimizer: {lr: 1.0, weight_decay: 1e-5}
momentum: {base_tau: 0.99}
