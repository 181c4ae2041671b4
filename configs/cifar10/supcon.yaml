defaults: [_base, ../_methods/supcon, ../_views/strong]
