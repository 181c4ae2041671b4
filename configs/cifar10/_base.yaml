# solo-learn's CIFAR-10 settings. It scales the probe's rate with the batch too.
backbone: {name: resnet18}
data: {dataset: cifar10}
optimizer:
  name: lars
  global_batch_size: 256
  classifier_lr: 0.1
  scale_classifier_lr: true
  kwargs: {clip_lr: true, eta: 0.02, exclude_bias_n_norm: true}
scheduler: {warmup_epochs: 10}
max_epochs: 1000
