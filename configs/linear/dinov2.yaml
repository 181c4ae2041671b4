# DINOv2's protocol: the last four class tokens beside the mean of the patch tokens.
defaults: [_paper]
probe: {features: class_token_and_mean_patch, last_blocks: 4}
optimizer:
  name: sgd
  global_batch_size: 1024
  lr: 0.001
  lr_grid: [1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 0.01, 0.02, 0.05, 0.1]
max_steps: 12500
