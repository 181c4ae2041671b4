defaults: [../cifar10/ressl]
data: {dataset: cifar100}
