# The 200-epoch ResNet-50 setting of Wang et al. (2021).
defaults: [_base]
method: densecl
method_kwargs: {proj_hidden_dim: 2048, proj_batchnorm: false, queue_size: 65536, symmetric: false}
augmentations:
  - rrc: {crop_min_scale: 0.2}
    color_jitter: {prob: 0.8, saturation: 0.4}
    grayscale: {prob: 0.2}
    gaussian_blur: {prob: 0.5}
    horizontal_flip: {prob: 0.5}
    num_crops: 2
momentum: {base_tau: 0.999, final_tau: 0.999}
optimizer: {name: sgd, global_batch_size: 256, lr: 0.03, weight_decay: 1e-4}
scheduler: {warmup_epochs: 0}
max_epochs: 200
