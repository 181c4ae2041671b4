# DINOv2's two large and eight small crops.
augmentations:
  - &large
    rrc: {crop_min_scale: 0.32}
    color_jitter: {prob: 0.8}
    grayscale: {prob: 0.2}
    gaussian_blur: {prob: 1.0}
    horizontal_flip: {prob: 0.5}
    crop_size: 224
  - {<<: *large, gaussian_blur: {prob: 0.1}, solarization: {prob: 0.2}}
  - <<: *large
    rrc: {crop_min_scale: 0.05, crop_max_scale: 0.32}
    gaussian_blur: {prob: 0.5}
    crop_size: 96
    num_crops: 8
