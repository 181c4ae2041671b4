defaults: [_base, ../_methods/mae, ../_views/plain]
backbone: {kwargs: {patch_size: 4}}
