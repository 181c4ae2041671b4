method: barlow_twins
method_kwargs: {proj_hidden_dim: 2048, proj_output_dim: 2048, lamb: 0.0051, scale_loss: 0.1}
optimizer: {lr: 0.3, weight_decay: 1e-4}
