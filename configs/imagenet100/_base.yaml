# solo-learn's ImageNet-100 settings: its CIFAR-10 optimizer, with 128 images on each of two GPUs.
defaults: [../cifar10/_base, ../_data/imagenet100]
max_epochs: 400
