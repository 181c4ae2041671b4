# The 400-epoch ResNet-50 setting of Pang et al. (2022), without multi-crop.
defaults: [_base, ../_views/asymmetric]
method: smog
method_kwargs: {num_prototypes: 3000, beta: 0.99, regroup_every: 300, queue_size: 614400}
momentum: {base_tau: 0.999, final_tau: 0.999}
optimizer:
  name: lars
  global_batch_size: 2048
  lr: 0.3
  weight_decay: 1e-6
  kwargs: {eta: 0.001, eps: 0, exclude_bias_n_norm: true, decay_in_norm: true}
max_epochs: 400
