defaults: [../cifar10/nnbyol]
data: {dataset: cifar100}
