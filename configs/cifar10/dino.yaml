defaults: [_base, ../_methods/dino, ../_views/asymmetric_small]
