defaults: [_base]
data: {dataset: cifar100}
