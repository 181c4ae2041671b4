defaults: [../cifar10/vicreg]
data: {dataset: cifar100}
