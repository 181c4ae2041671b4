defaults: [_base, ../_methods/ressl, ../_views/ressl]
