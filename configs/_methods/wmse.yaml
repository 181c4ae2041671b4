method: wmse
method_kwargs: {proj_hidden_dim: 1024, proj_output_dim: 64, whitening_size: 128}
optimizer: {name: adam, lr: 2e-3, classifier_lr: 3e-3, weight_decay: 1e-6}
scheduler: {warmup_start_lr: 0}
