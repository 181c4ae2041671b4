defaults: [../cifar10/simclr]
data: {dataset: cifar100}
