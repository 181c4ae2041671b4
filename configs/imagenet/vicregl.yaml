# The 100-epoch ResNet-50 setting in the code of Bardes et al. (2022).
defaults: [_base, ../_views/asymmetric]
method: vicregl
backbone: {zero_init_residual: true}
method_kwargs: {proj_hidden_dim: 8192, proj_output_dim: 8192, patch_proj_dim: 512}
optimizer:
  name: lars
  global_batch_size: 512
  lr: 0.3
  weight_decay: 1e-6
  kwargs: {eta: 0.001, eps: 0, exclude_bias_n_norm: true, decay_in_norm: true}
scheduler: {warmup_start_lr: 0, min_lr: 0.0006}
