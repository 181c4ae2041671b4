defaults: [_base, ../_data/imagenet]
