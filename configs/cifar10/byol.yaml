defaults: [_base, ../_views/asymmetric_32]
name: byol-cifar10
method: byol
method_kwargs: {proj_hidden_dim: 4096, proj_output_dim: 256, pred_hidden_dim: 4096}
momentum: {base_tau: 0.99}
optimizer: {lr: 1.0, weight_decay: 1e-5}
