defaults: [_base, ../_views/symmetric_224]
name: simclr-imagenet100
method: simclr
method_kwargs: {proj_hidden_dim: 4096, proj_output_dim: 512, proj_batchnorm: false, temperature: 0.2}
optimizer: {lr: 0.3, weight_decay: 1e-4}
