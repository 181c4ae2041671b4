# The 800-epoch ViT-S/16 setting of Assran et al. (2022).
defaults: [_base]
method: msn
backbone: {name: vit_small}
method_kwargs: {proj_hidden_dim: 2048, proj_output_dim: 256}
augmentations:
  - &large
    rrc: {crop_min_scale: 0.3}
    color_jitter: {prob: 0.8, saturation: 0.4}
    grayscale: {prob: 0.2}
    gaussian_blur: {prob: 0.5}
    horizontal_flip: {prob: 0.5}
    crop_size: 224
    num_crops: 2
  - {<<: *large, rrc: {crop_min_scale: 0.05, crop_max_scale: 0.3}, crop_size: 96, num_crops: 10}
momentum: {base_tau: 0.996, final_tau: 1.0, schedule: linear, network: teacher}
optimizer: {global_batch_size: 1024, lr: 0.001, lr_scaling: none, decay_tokens: true}
scheduler: {warmup_epochs: 15, warmup_start_lr: 2e-4, min_lr: 1e-6}
gradient_clip_val: 3.0
max_epochs: 800
