method: vibcreg
method_kwargs:
  proj_hidden_dim: 2048
  proj_output_dim: 2048
  cov_loss_weight: 200
  iternorm: true
optimizer: {lr: 0.3, weight_decay: 1e-4, kwargs: {clip_lr: false}}
