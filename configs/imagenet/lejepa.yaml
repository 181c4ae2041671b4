# What Balestriero and LeCun (2025) recommend, on a ViT-L/14. Their ImageNet script is not
# published: docs/reference/methods.md says where each setting comes from.
defaults: [_base]
method: lejepa
backbone: {name: vit_large, kwargs: {patch_size: 14, drop_path_rate: 0.1}}
method_kwargs: {embedding_size: 512, proj_hidden_dim: 2048, proj_output_dim: 512, num_slices: 1024}
augmentations:
  - &large
    rrc: {crop_min_scale: 0.3}
    color_jitter: {prob: 0.8}
    grayscale: {prob: 0.2}
    gaussian_blur: {prob: 0.5}
    solarization: {prob: 0.2}
    horizontal_flip: {prob: 0.5}
    crop_size: 224
    num_crops: 2
  - {<<: *large, rrc: {crop_min_scale: 0.05, crop_max_scale: 0.3}, crop_size: 98, num_crops: 6}
optimizer:
  global_batch_size: 512
  lr: 5e-4
  lr_scaling: none
  weight_decay: 0.05
  exclude_bias_n_norm_wd: false
scheduler: {warmup_start_lr: 5e-6, min_lr: 5e-7}
