method: nnclr
method_kwargs:
  proj_hidden_dim: 2048
  proj_output_dim: 256
  pred_hidden_dim: 4096
  queue_size: 65536
  temperature: 0.2
optimizer: {lr: 0.4, weight_decay: 1e-5}
