defaults: [_base, ../_methods/byol, ../_views/asymmetric]
method_kwargs: {pred_hidden_dim: 8192}
optimizer: {lr: 0.5, weight_decay: 1e-6}
