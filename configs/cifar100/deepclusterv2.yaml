defaults: [../cifar10/deepclusterv2]
data: {dataset: cifar100}
