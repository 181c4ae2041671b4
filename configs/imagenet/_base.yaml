backbone: {name: resnet50}
data:
  dataset: imagenet
  train_path: datasets/imagenet/train
  val_path: datasets/imagenet/val
scheduler: {warmup_epochs: 10}
max_epochs: 100
