# solo-learn has no ImageNet-100 recipe for this method; these are its CIFAR settings.
defaults: [_base, ../_methods/nnsiam, ../_views/asymmetric]
