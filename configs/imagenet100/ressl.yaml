defaults: [_base, ../_methods/ressl, ../_views/ressl]
optimizer: {lr: 0.3}
