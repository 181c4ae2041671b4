defaults: [../cifar10/nnclr]
data: {dataset: cifar100}
