defaults: [../cifar10/all4one]
data: {dataset: cifar100}
