defaults: [_base, ../_methods/simsiam, ../_views/asymmetric]
