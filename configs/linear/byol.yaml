# BYOL's protocol for a ResNet-50, with the one learning rate of the authors' code.
defaults: [_paper]
optimizer: {name: sgd, global_batch_size: 4096, lr: 0.2, kwargs: {nesterov: true}}
max_epochs: 80
