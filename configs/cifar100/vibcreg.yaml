defaults: [../cifar10/vibcreg]
data: {dataset: cifar100}
