# The ViT-H/16 setting for ImageNet in the code of Yang et al. (2025). Their 400 epochs of 1,605
# steps are 4,115 of ours.
defaults: [_base]
method: pixio
backbone:
  name: vit_large
  kwargs: {embed_dim: 1280, depth: 32, drop_path_rate: 0.4, class_token_std: 0.02}
method_kwargs: {decoder_depth: 32, mask_block: 4}
augmentations: [{rrc: {crop_min_scale: 0.2}, horizontal_flip: {prob: 0.5}, crop_size: 256}]
optimizer: {global_batch_size: 8192, lr: 2.5e-5, weight_decay: 0.05, decay_tokens: true}
scheduler: {warmup_epochs: 411, warmup_start_lr: 0}
max_epochs: 4115
