# MAE's protocol: BatchNorm between the class token and the classifier.
defaults: [_paper]
probe: {features: class_token, batch_norm: true}
optimizer: {name: lars, global_batch_size: 16384, lr: 0.1, kwargs: {exclude_bias_n_norm: true}}
scheduler: {warmup_epochs: 10}
max_epochs: 90
