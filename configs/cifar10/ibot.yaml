defaults: [_small]
method: ibot
backbone: {name: vit_tiny, kwargs: {patch_size: 4}}
