defaults: [_base, ../_data/imagenet100]
name: finetune-imagenet100
