# What the fast recipes share. docs/fast.md says what each part is for.
backbone: {whitening_layer: true}
augmentations:
  - rrc: {crop_min_scale: auto}
    color_jitter: {prob: 0.8, saturation: 0.4}
    grayscale: {prob: 0.35}
    horizontal_flip: {prob: 0.5}
    num_crops: 2
view_schedule: [{until: 0.95, size: 0.5}]
optimizer:
  name: muon
  global_batch_size: 96
  weight_decay: auto
  final_weight_decay: null
  kwargs: {ns_steps: 3, block_size: 128}
scheduler: {name: warmup_stable_decay, decay_share: 1.0}
max_steps: 2000
