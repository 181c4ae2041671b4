defaults: [../cifar10/swav]
data: {dataset: cifar100}
