# The 800-epoch ViT-B/16 setting of Xie et al. (2022).
defaults: [_base]
method: simmim
backbone: {name: vit_base, kwargs: {drop_path_rate: 0.1, init_values: 0.1}}
method_kwargs: {mask_block: 2}
optimizer: {global_batch_size: 2048, lr: 5e-5, weight_decay: 0.05}
# Theirs falls to a tenth at once, at epoch 700.
scheduler: {name: warmup_stable_decay, decay_share: 0.125, warmup_start_lr: 2e-6}
gradient_clip_val: 5.0
max_epochs: 800
