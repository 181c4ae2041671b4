defaults: [_base, ../_methods/nnclr, ../_views/asymmetric_small]
