defaults: [../cifar10/mae]
data: {dataset: cifar100}
