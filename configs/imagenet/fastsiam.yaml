# The 25-epoch ResNet-50 setting of Pototzky et al. (2022), with four views.
defaults: [_base]
method: fastsiam
method_kwargs: {proj_hidden_dim: 2048, proj_output_dim: 2048, pred_hidden_dim: 512}
augmentations:
  - rrc: {crop_min_scale: 0.2}
    color_jitter: {prob: 0.8, saturation: 0.4}
    grayscale: {prob: 0.2}
    gaussian_blur: {prob: 0.5}
    horizontal_flip: {prob: 0.5}
    num_crops: 4
optimizer: {name: sgd, global_batch_size: 256, lr: 0.125, weight_decay: 1e-4}
scheduler: {warmup_epochs: 0}
max_epochs: 25
