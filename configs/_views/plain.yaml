# One view, cropped and flipped.
augmentations:
  - rrc: {crop_min_scale: 0.08, crop_max_scale: 1.0}
    horizontal_flip: {prob: 0.5}
    num_crops: 1
