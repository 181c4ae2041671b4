# solo-learn's ImageNet-100 settings: its CIFAR-10 optimizer, with 128 images on each of two GPUs.
defaults: [../cifar10/_base]
data:
  dataset: imagenet100
  train_path: datasets/imagenet-100/train
  val_path: datasets/imagenet-100/val
max_epochs: 400
