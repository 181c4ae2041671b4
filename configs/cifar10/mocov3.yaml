defaults: [_base, ../_methods/mocov3, ../_views/asymmetric_small]
