defaults: [_small]
method: dinov2
backbone: {name: vit_tiny, kwargs: {patch_size: 4}}
