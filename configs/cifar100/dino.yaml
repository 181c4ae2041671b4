defaults: [../cifar10/dino]
data: {dataset: cifar100}
