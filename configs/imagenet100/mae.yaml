defaults: [_base, ../_methods/mae, ../_views/plain]
backbone: {name: vit_base}
scheduler: {warmup_start_lr: 0}
