defaults: [_base]
name: linear-cifar10
data: {dataset: cifar10}
