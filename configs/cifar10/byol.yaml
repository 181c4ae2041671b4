defaults: [_base, ../_methods/byol, ../_views/asymmetric_small]
