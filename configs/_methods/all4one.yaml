method: all4one
method_kwargs:
  proj_hidden_dim: 2048
  proj_output_dim: 256
  pred_hidden_dim: 4096
  queue_size: 98304
  temperature: 0.2
optimizer: {lr: 1.0, weight_decay: 1e-5}
momentum: {base_tau: 0.99}
