name: mocov2plus
method: mocov2plus
imports: []
backbone:
  name: resnet18
  kwargs:
    channels:
    - 4
    - 4
    - 6
    - 6
    layers:
    - 1
    - 1
    - 1
    - 1
  stem: cifar
  weights: null
  frozen_share: 0.0
  train_last_blocks: null
  grad_checkpointing: false
method_kwargs:
  proj_hidden_dim: 8
  proj_output_dim: 8
  proj_batchnorm: false
  queue_size: 40
  temperature: 0.2
momentum:
  base_tau: 0.99
  final_tau: 0.999
data:
  dataset: custom
  train_path: /tmp/solo-released/images/train
  val_path: /tmp/solo-released/images/val
  val_fraction: 0.0
  format: image_folder
  no_labels: false
  fraction: null
  num_classes: 3
  channels: 3
  mean:
  - 0.448
  - 0.453
  - 0.447
  std:
  - 0.21
  - 0.221
  - 0.229
  max_pixels: 150000000
  max_skipped: 0.1
  executor: workers
  num_workers: 0
  worker_start_method: auto
augmentations:
- rrc:
    enabled: true
    crop_min_scale: 0.08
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
    max_sigma: 2.0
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
  crop_size: 16
  relative_size: 1.0
  num_crops: 2
optimizer:
  name: sgd
  global_batch_size: 8
  micro_batch_size: null
  lr: 0.3
  lr_grid: null
  lr_scaling: linear
  classifier_lr: 0.3
  scale_classifier_lr: true
  weight_decay: 0.0001
  final_weight_decay: null
  layer_decay: null
  exclude_bias_n_norm_wd: false
  kwargs:
    momentum: 0.9
    dampening: 0.0
    nesterov: false
scheduler:
  name: warmup_cosine
  warmup_epochs: 0.5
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
max_epochs: 1000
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
  dir: queue
  frequency: 1
  every_n_steps: null
  keep_prev: false
auto_resume:
  enabled: true
wandb:
  enabled: false
  project: solo
  entity: null
  group: null
  offline: false
tensorboard:
  enabled: false
report:
  enabled: false
log_every_n_steps: 1
check_val_every_n_epoch: 1
val_check_interval: null
enable_progress_bar: false
