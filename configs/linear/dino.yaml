# DINO's protocol for a ViT-S: the class tokens of the last four blocks.
defaults: [_paper]
probe: {features: class_token, last_blocks: 4}
optimizer: {name: sgd, global_batch_size: 1024, lr: 0.001}
scheduler: {interval: epoch}
max_epochs: 100
