# Barlow Twins' protocol for a ResNet-50.
defaults: [_paper]
optimizer: {name: sgd, global_batch_size: 256, lr: 0.3, weight_decay: 1e-6}
scheduler: {interval: epoch}
max_epochs: 100
