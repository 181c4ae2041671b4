# The 0.6B model of El-Nouby et al. (2024), with their settings on ImageNet in place of their
# two billion images.
defaults: [_base]
method: aim
backbone:
  name: vit_large
  kwargs: {patch_size: 14, embed_dim: 1536, depth: 24, num_heads: 12, qkv_bias: false}
method_kwargs: {decoder_embed_dim: 2048, decoder_depth: 12}
optimizer: {global_batch_size: 4096, lr: 0.001, lr_scaling: none, weight_decay: 0.05}
scheduler: {warmup_epochs: 100, warmup_start_lr: 0}
gradient_clip_val: 1.0
max_epochs: 400
