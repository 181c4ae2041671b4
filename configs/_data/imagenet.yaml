data:
  dataset: imagenet
  train_path: datasets/imagenet/train
  val_path: datasets/imagenet/val
  fit: center
