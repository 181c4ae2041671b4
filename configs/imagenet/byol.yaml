# The 100-epoch setting of Grill et al. (2020).
defaults: [_base, ../_views/asymmetric_224]
name: byol-imagenet
method: byol
method_kwargs: {proj_hidden_dim: 4096, proj_output_dim: 256, pred_hidden_dim: 4096}
momentum: {base_tau: 0.99}
optimizer:
  name: lars
  global_batch_size: 4096
  lr: 0.45
  weight_decay: 1e-6
  kwargs: {eta: 0.001, exclude_bias_n_norm: true}
