defaults: [_base, ../_methods/nnsiam, ../_views/asymmetric_small]
