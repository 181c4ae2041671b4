name: lr=0.01-d96b59
method: simclr
imports: []
backbone:
  name: vit_tiny
  kwargs:
    patch_size: 4
    embed_dim: 12
    depth: 2
    drop_path_rate: 0.3
  stem: auto
  weights: null
  frozen_share: 0.0
  train_last_blocks: null
  grad_checkpointing: false
method_kwargs:
  proj_hidden_dim: 8
  proj_output_dim: 8
  proj_batchnorm: true
  temperature: 0.2
momentum: null
data:
  dataset: custom
  train_path: images/train
  val_path: images/val
  val_fraction: 0.0
  format: image_folder
  no_labels: false
  fraction: null
  num_classes: null
  channels: auto
  mean: auto
  std: auto
  max_pixels: 150000000
  max_skipped: 0.1
  executor: auto
  num_workers: 0
  worker_start_method: auto
augmentations:
- rrc:
    enabled: true
    crop_min_scale: auto
    crop_max_scale: 1.0
  color_jitter:
    prob: 0.8
    brightness: 0.4
    contrast: 0.4
    saturation: 0.4
    hue: 0.1
  grayscale:
    prob: 0.2
  gaussian_blur:
    prob: 0.5
    min_sigma: 0.1
    max_sigma: auto
  solarization:
    prob: 0.0
  equalization:
    prob: 0.0
  horizontal_flip:
    prob: 0.5
  vertical_flip:
    prob: 0.0
  rotate90:
    prob: 0.0
  rand_augment: null
  crop_size: auto
  relative_size: 1.0
  num_crops: 2
optimizer:
  name: adamw
  global_batch_size: 8
  micro_batch_size: null
  lr: 0.01
  lr_grid: null
  lr_scaling: linear
  classifier_lr: auto
  scale_classifier_lr: false
  weight_decay: auto
  final_weight_decay: null
  layer_decay: null
  exclude_bias_n_norm_wd: auto
  kwargs:
    betas:
    - 0.9
    - 0.999
    eps: 1.0e-08
    amsgrad: false
scheduler:
  name: warmup_cosine
  warmup_epochs: auto
  warmup_start_lr: 3.0e-05
  min_lr: 0.0
  lr_decay_steps: null
  gamma: auto
  interval: step
knn_eval:
  enabled: false
  k: 20
  temperature: 0.07
  distance_func: cosine
seed: 5
max_epochs: null
max_steps: 6
accumulate_grad_batches: 1
gradient_clip_val: null
gradient_clip_algorithm: norm
sync_batchnorm: true
precision: 64-true
pretrain_method: null
finetune: false
precompute: false
label_smoothing: 0.0
mixup: 0.0
cutmix: 0.0
auto_augment: false
accelerator: cpu
devices: auto
num_nodes: 1
strategy: auto
distributed_timeout: 1800.0
deterministic: false
compile: auto
performance:
  disable_channel_last: false
checkpoint:
  enabled: true
  dir: trained_models
  frequency: 1
  every_n_steps: null
  keep_prev: false
auto_resume:
  enabled: true
wandb:
  enabled: false
  project: solo
  entity: null
  group: sweep
  offline: false
tensorboard:
  enabled: false
report:
  enabled: false
log_every_n_steps: 1
check_val_every_n_epoch: 1
val_check_interval: null
enable_progress_bar: false
