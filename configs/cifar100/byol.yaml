defaults: [../cifar10/byol]
data: {dataset: cifar100}
