# The 100-epoch setting of Wu et al. (2026), on a ViT-B/16.
defaults: [_base]
method: visreg
backbone: {name: vit_base, kwargs: {drop_path_rate: 0.1}}
method_kwargs: {proj_hidden_dim: 2048, proj_output_dim: 256, lamb: 0.9, num_slices: 2048}
augmentations:
  - &large
    rrc: {crop_min_scale: 0.3}
    color_jitter: {prob: 0.8}
    grayscale: {prob: 0.2}
    gaussian_blur: {prob: 0.5}
    solarization: {prob: 0.2}
    horizontal_flip: {prob: 0.5}
    crop_size: 224
    num_crops: 4
  - {<<: *large, rrc: {crop_min_scale: 0.05, crop_max_scale: 0.3}, crop_size: 96, num_crops: 6}
optimizer: {global_batch_size: 512, lr: 9e-4, lr_scaling: none, weight_decay: 0.05}
scheduler: {warmup_epochs: 1, warmup_start_lr: 9e-6, min_lr: 9e-7}
