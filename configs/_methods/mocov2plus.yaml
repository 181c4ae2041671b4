method: mocov2plus
method_kwargs:
  proj_hidden_dim: 2048
  proj_output_dim: 256
  proj_batchnorm: false
  queue_size: 32768
  temperature: 0.2
optimizer: {name: sgd, lr: 0.3, classifier_lr: 0.3, weight_decay: 1e-4}
momentum: {base_tau: 0.99, final_tau: 0.999}
