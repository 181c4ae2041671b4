# SimCLR's protocol for a ResNet-50.
defaults: [_paper]
probe: {init_std: 0}
optimizer:
  name: sgd
  global_batch_size: 4096
  lr: 0.1
  weight_decay: 1e-6
  exclude_bias_n_norm_wd: true
  kwargs: {nesterov: true}
max_epochs: 90
