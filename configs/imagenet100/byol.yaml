defaults: [_base, ../_views/asymmetric_224]
name: byol-imagenet100
method: byol
method_kwargs: {proj_hidden_dim: 4096, proj_output_dim: 256, pred_hidden_dim: 8192}
momentum: {base_tau: 0.99}
optimizer: {lr: 0.5, weight_decay: 1e-6}
