# VICReg's two views for small images, without blur.
augmentations:
  - rrc: {crop_min_scale: 0.2, crop_max_scale: 1.0}
    color_jitter: {prob: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.1}
    grayscale: {prob: 0.2}
    solarization: {prob: 0.1}
    horizontal_flip: {prob: 0.5}
    num_crops: 2
