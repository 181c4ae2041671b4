defaults: [../cifar10/simsiam]
data: {dataset: cifar100}
