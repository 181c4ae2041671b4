defaults: [_base, ../_data/imagenet100]
