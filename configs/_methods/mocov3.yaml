method: mocov3
method_kwargs:
  proj_hidden_dim: 4096
  proj_output_dim: 256
  pred_hidden_dim: 4096
  temperature: 0.2
optimizer: {lr: 0.3, classifier_lr: 0.3, weight_decay: 1e-6}
momentum: {base_tau: 0.99}
