defaults: [_base, ../_methods/deepclusterv2, ../_views/strong]
