defaults: [_base, ../_methods/vibcreg, ../_views/vicreg]
optimizer: {kwargs: {clip_lr: true}}
