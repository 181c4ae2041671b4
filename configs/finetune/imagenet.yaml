defaults: [_base, ../_data/imagenet]
name: finetune-imagenet
