defaults: [../cifar10/barlow_twins]
data: {dataset: cifar100}
