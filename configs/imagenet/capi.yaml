# The ViT-L/14 setting of Darcet et al. (2025): 500,000 steps, which are 6,410 epochs of ImageNet.
defaults: [_base]
method: capi
backbone:
  name: vit_large_patch16_dinov3  # timm's ViT with rotary positions
  kwargs: {patch_size: 14, reg_tokens: 15, drop_path_rate: 0.2, drop_path_uniform: true, init_values: null}
method_kwargs:
  predictor_dim: 1024
  predictor_depth: 12
  predictor_num_heads: 16
  num_prototypes: 16384
momentum: {base_tau: 0.999, final_tau: 1.0, network: teacher}
optimizer: {global_batch_size: 16384, lr: 0.001, lr_scaling: none}
scheduler: {warmup_epochs: 641, warmup_start_lr: 0, min_lr: 1e-4}
max_epochs: 6410
