# CAPI's protocol: attentive probing of the patch tokens.
defaults: [_paper]
probe: {attentive: true, init_std: 0.02}
optimizer:
  name: adamw
  global_batch_size: 1024
  lr: 0.001
  lr_grid: [1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 0.01]
  weight_decay: 1e-3
  kwargs: {betas: [0.9, 0.95]}
scheduler: {warmup_epochs: 1}  # 1,250 steps on ImageNet
max_steps: 12500
