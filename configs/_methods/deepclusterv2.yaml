method: deepclusterv2
method_kwargs:
  proj_hidden_dim: 2048
  proj_output_dim: 128
  num_prototypes: [3000, 3000, 3000]
  bootstrap: false
optimizer: {lr: 0.6, weight_decay: 1e-6}
scheduler: {warmup_epochs: 11, warmup_start_lr: 0, min_lr: 0.0006}
