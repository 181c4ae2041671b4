defaults: [_base, ../_methods/nnbyol, ../_views/asymmetric_small]
