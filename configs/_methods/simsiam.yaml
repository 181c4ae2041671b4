method: simsiam
method_kwargs: {proj_hidden_dim: 2048, proj_output_dim: 2048, pred_hidden_dim: 512}
optimizer: {name: sgd, lr: 0.5, weight_decay: 1e-5}
