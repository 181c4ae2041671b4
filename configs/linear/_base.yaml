# solo-learn's protocol, with more rates around its 0.1. Give pretrained_feature_extractor=RUN.
defaults: [../_views/plain]
pretrained_feature_extractor: null
data: {fit: center}
probe: {balance_classes: false}
optimizer:
  name: sgd
  global_batch_size: 256
  lr: 0.1
  lr_grid: [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3]
  weight_decay: 0
scheduler: {name: step, lr_decay_steps: [60, 80]}
max_epochs: 100
