defaults: [_small]
method: distill
backbone: {name: resnet18}
