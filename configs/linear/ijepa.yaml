# I-JEPA's protocol, in one of the forms that its paper searches: the mean patch token of the last
# four blocks, with BatchNorm.
defaults: [_paper]
probe: {features: mean_patch, last_blocks: 4, batch_norm: true}
optimizer:
  name: lars
  global_batch_size: 16384
  lr: 0.01
  lr_grid: [0.001, 0.01, 0.05]
  kwargs: {exclude_bias_n_norm: true}
scheduler: {name: step, lr_decay_steps: [15, 30, 45], gamma: 0.1}
max_epochs: 50
