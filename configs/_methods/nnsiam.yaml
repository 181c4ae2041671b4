method: nnsiam
method_kwargs:
  proj_hidden_dim: 2048
  proj_output_dim: 2048
  pred_hidden_dim: 4096
  queue_size: 65536
optimizer: {name: sgd, lr: 0.5, weight_decay: 1e-5}
