defaults: [_base]
data: {dataset: cifar10}
