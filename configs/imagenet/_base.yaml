defaults: [../_data/imagenet]
backbone: {name: resnet50}
scheduler: {warmup_epochs: 10}
max_epochs: 100
