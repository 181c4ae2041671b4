# The 800-epoch ViT-B/16 setting of He et al. (2022).
defaults: [_base, ../_methods/mae]
backbone: {name: vit_base, kwargs: {class_token_std: 0.02}}
method_kwargs: {decoder_norm_eps: 1e-6}
augmentations: [{rrc: {crop_min_scale: 0.2}, horizontal_flip: {prob: 0.5}}]
optimizer:
  global_batch_size: 4096
  lr: 1.5e-4
  classifier_lr: auto
  exclude_bias_n_norm_wd: true
  decay_tokens: true
  kwargs: {betas: [0.9, 0.95]}
scheduler: {warmup_epochs: 40, warmup_start_lr: 0}
max_epochs: 800
