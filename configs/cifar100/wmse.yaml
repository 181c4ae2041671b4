defaults: [../cifar10/wmse]
data: {dataset: cifar100}
