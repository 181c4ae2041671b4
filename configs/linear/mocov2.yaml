# MoCo v2's protocol for a ResNet-50.
defaults: [_paper]
optimizer: {name: sgd, global_batch_size: 256, lr: 30}
scheduler: {name: step, lr_decay_steps: [60, 80], gamma: 0.1}
max_epochs: 100
