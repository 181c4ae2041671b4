defaults: [../cifar10/supcon]
data: {dataset: cifar100}
