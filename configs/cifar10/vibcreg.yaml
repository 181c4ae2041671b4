defaults: [_base, ../_methods/vibcreg, ../_views/vicreg_small]
