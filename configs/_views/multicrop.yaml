# DINO's two large and eight small crops.
augmentations:
  - rrc: {crop_min_scale: 0.4, crop_max_scale: 1.0}
    color_jitter: {prob: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.1}
    grayscale: {prob: 0.2}
    gaussian_blur: {prob: 1.0}
    horizontal_flip: {prob: 0.5}
    crop_size: 224
    num_crops: 1
  - rrc: {crop_min_scale: 0.4, crop_max_scale: 1.0}
    color_jitter: {prob: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.1}
    grayscale: {prob: 0.2}
    gaussian_blur: {prob: 0.1}
    solarization: {prob: 0.2}
    horizontal_flip: {prob: 0.5}
    crop_size: 224
    num_crops: 1
  - rrc: {crop_min_scale: 0.05, crop_max_scale: 0.4}
    color_jitter: {prob: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.1}
    grayscale: {prob: 0.2}
    gaussian_blur: {prob: 0.5}
    horizontal_flip: {prob: 0.5}
    crop_size: 96
    num_crops: 8
