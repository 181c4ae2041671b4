method: ressl
method_kwargs:
  proj_hidden_dim: 4096
  proj_output_dim: 256
  proj_batchnorm: false
  queue_size: 65536
  temperature_q: 0.1
  temperature_k: 0.04
optimizer: {name: sgd, lr: 0.05, weight_decay: 1e-4}
momentum: {base_tau: 0.99}
