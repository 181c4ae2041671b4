defaults: [../cifar10/mocov2plus]
data: {dataset: cifar100}
