data:
  dataset: imagenet100
  train_path: datasets/imagenet-100/train
  val_path: datasets/imagenet-100/val
  fit: center
