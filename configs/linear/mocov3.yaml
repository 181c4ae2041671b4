# MoCo v3's protocol for a ViT. For a ResNet-50, set optimizer.lr=0.1.
defaults: [_paper]
optimizer: {name: sgd, global_batch_size: 1024, lr: 3}
scheduler: {interval: epoch}
max_epochs: 90
