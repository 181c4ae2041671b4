# A first run that needs no download and no GPU: SimCLR on 6,000 Fashion-MNIST images, with
# the optimizer and the small views of the fast recipes.
name: quickstart
method: simclr
backbone: {name: small_cnn}
data: {dataset: sample}
augmentations:
  - rrc: {crop_min_scale: 0.15}
    color_jitter: {prob: 0.8, brightness: 0.8, contrast: 0.8}
    horizontal_flip: {prob: 0.5}
    num_crops: 2
view_schedule: [{until: 0.9, size: 0.5}]
optimizer: {name: muon, global_batch_size: 128}
scheduler: {name: warmup_stable_decay, decay_share: 1.0}
knn_eval: {enabled: true}
max_steps: 230
check_val_every_n_epoch: 5
