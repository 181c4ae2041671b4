defaults: [_base, ../_methods/swav, ../_views/strong]
