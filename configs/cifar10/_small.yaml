# For methods that have no published CIFAR-10 setting: their own defaults, on a small network.
data: {dataset: cifar10}
optimizer: {global_batch_size: 256}
max_epochs: 200
