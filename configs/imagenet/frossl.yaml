# The 100-epoch ImageNet setting in the code of Skean et al. (2024), which has a ResNet-18.
defaults: [_base, ../_views/vicreg]
method: frossl
backbone: {name: resnet18}
method_kwargs: {proj_hidden_dim: 2048, proj_output_dim: 1024, invariance_weight: 2.0}
optimizer:
  name: lars
  global_batch_size: 512
  lr: 0.3
  weight_decay: 1e-4
  kwargs: {clip_lr: true, eta: 0.02, exclude_bias_n_norm: true}
