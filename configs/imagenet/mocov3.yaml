# The 300-epoch ViT-S/16 setting of Chen et al. (2021). Their ViT-S has 12 heads.
defaults: [_base, ../_views/asymmetric]
method: mocov3
backbone: {name: vit_small, kwargs: {num_heads: 12}}
method_kwargs:
  proj_hidden_dim: 4096
  proj_output_dim: 256
  pred_hidden_dim: 4096
  temperature: 0.2
  ema_before_forward: true
momentum: {base_tau: 0.99}
optimizer:
  name: adamw
  global_batch_size: 4096
  lr: 1.5e-4
  weight_decay: 0.1
  exclude_bias_n_norm_wd: false
scheduler: {warmup_epochs: 40, warmup_start_lr: 0}
max_epochs: 300
