# solo-learn's 100-epoch setting.
defaults: [_base, ../_methods/barlow_twins, ../_views/asymmetric]
method_kwargs: {proj_hidden_dim: 4096, proj_output_dim: 4096, lamb: 0.0051, scale_loss: 0.048}
optimizer:
  name: lars
  global_batch_size: 256
  lr: 0.8
  weight_decay: 1.5e-6
  kwargs: {eta: 0.001, exclude_bias_n_norm: true}
