defaults: [_base, ../_methods/vicreg, ../_views/vicreg_small]
