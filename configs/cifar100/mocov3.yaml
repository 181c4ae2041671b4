defaults: [../cifar10/mocov3]
data: {dataset: cifar100}
