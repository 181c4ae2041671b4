name: simclr
method: simclr
imports: []
backbone:
  name: resnet18
  kwargs: {}
  stem: standard
  zero_init_residual: false
  whitening_layer: false
  weights: /tmp/solo-released-2/weights
  network: null
  frozen_share: 0.1
  train_last_blocks: null
  grad_checkpointing: false
  token_dropout: 0.0
method_kwargs:
  proj_hidden_dim: 8
  proj_output_dim: 8
  proj_batchnorm: true
  proj_last_batchnorm: false
  joint_batchnorm: false
  scale_loss: 1.0
  temperature: 0.2
  feature_loss_weight: 0.0
  feature_temperature: 0.05
momentum: null
data:
  dataset: custom
  train_path: /tmp/solo-released-2/scans
  val_path: null
  val_fraction: 0.0
  root: null
  path_column: null
  label_column: null
  label_type: auto
  group_column: null
  split: null
  val_split: null
  format: image_folder
  no_labels: false
  fraction: null
  num_classes: 0
  channels: 3
  mean:
  - 0.485
  - 0.456
  - 0.406
  std:
  - 0.229
  - 0.224
  - 0.225
  value_range:
  - 0.0
  - 4095.0
  nodata: detect
  fit: center
  group_views: 1.0
  max_pixels: 150000000
  max_skipped: 0.1
  executor: workers
  num_workers: 0
  worker_start_method: auto
augmentations:
- rrc:
    enabled: true
    crop_min_scale: 0.3
    crop_max_scale: 1.0
    fallback: random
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
    max_sigma: 0.14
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
  transform: null
view_schedule: []
optimizer:
  name: adamw
  global_batch_size: 8
  micro_batch_size: null
  lr: 0.00226
  lr_grid: null
  lr_scaling: linear
  classifier_lr: 0.01
  scale_classifier_lr: false
  weight_decay: 0.05
  final_weight_decay: null
  layer_decay: null
  layer_decay_style: timm
  bias_lr_factor: 1.0
  exclude_bias_n_norm_wd: true
  decay_tokens: false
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
  warmup_includes_peak: false
  min_lr: 0.0
  scale_min_lr: false
  step_offset: 0
  lr_decay_steps: null
  gamma: auto
  interval: step
  decay_share: 0.2
knn_eval:
  enabled: false
  k: 20
  temperature: 0.07
  distance_func: cosine
seed: 5
max_epochs: null
max_steps: 6
limit_train_batches: null
limit_val_batches: null
accumulate_grad_batches: 1
gradient_clip_val: null
gradient_clip_algorithm: norm
sync_batchnorm: true
precision: 64-true
pretrain_method: null
probe:
  features: pooled
  last_blocks: 1
  batch_norm: false
  attentive: false
  init_std: 0.0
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
  cuda_graph: false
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
