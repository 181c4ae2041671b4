defaults: [_small]
method: ijepa
backbone: {name: vit_tiny, kwargs: {patch_size: 4}}
