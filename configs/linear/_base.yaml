# solo-learn's protocol. Give pretrained_feature_extractor=RUN.
defaults: [../_views/plain]
pretrained_feature_extractor: null
optimizer: {name: sgd, global_batch_size: 256, lr: 0.1, weight_decay: 0}
scheduler: {name: step, lr_decay_steps: [60, 80]}
max_epochs: 100
