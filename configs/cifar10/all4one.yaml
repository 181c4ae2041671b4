defaults: [_base, ../_methods/all4one, ../_views/asymmetric_small]
