method: supcon
method_kwargs: {proj_hidden_dim: 2048, proj_output_dim: 256, temperature: 0.2}
optimizer: {name: sgd, lr: 0.4, weight_decay: 1e-5}
