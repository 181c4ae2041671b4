# SimSiam's protocol for a ResNet-50.
defaults: [_paper]
optimizer: {name: lars, global_batch_size: 4096, lr: 0.1}
scheduler: {interval: epoch}
max_epochs: 90
