defaults: [_base, ../_methods/simclr, ../_views/strong]
