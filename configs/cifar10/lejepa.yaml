defaults: [_small]
method: lejepa
backbone: {name: resnet18}
