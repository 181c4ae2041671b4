defaults: [../cifar10/nnsiam]
data: {dataset: cifar100}
