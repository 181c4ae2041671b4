# The 1000-epoch ResNet-50 setting of DetCon-B (Hénaff et al., 2021). Their best masks come from a
# segmentation algorithm. Without masks beside the images, the regions are those of a grid.
defaults: [_base, ../_views/asymmetric]
method: detcon
backbone: {zero_init_residual: true}
method_kwargs:
  proj_hidden_dim: 4096
  proj_output_dim: 256
  pred_hidden_dim: 4096
  num_regions: 16
  grid_size: 5
momentum: {base_tau: 0.996, final_tau: 1.0}
optimizer:
  name: lars
  global_batch_size: 4096
  lr: 0.2
  weight_decay: 1.5e-6
  kwargs: {eta: 0.001, eps: 0, exclude_bias_n_norm: true, decay_in_norm: true}
scheduler: {warmup_start_lr: 0}
max_epochs: 1000
