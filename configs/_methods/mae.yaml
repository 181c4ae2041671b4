method: mae
method_kwargs:
  decoder_embed_dim: 512
  decoder_depth: 8
  decoder_num_heads: 16
  mask_ratio: 0.75
  norm_pix_loss: true
optimizer:
  name: adamw
  lr: 2e-4
  classifier_lr: 2e-4
  weight_decay: 0.05
  exclude_bias_n_norm_wd: false
backbone: {name: vit_small, kwargs: {num_heads: 12, global_pool: token}}
