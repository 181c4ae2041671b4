defaults: [_base, ../_methods/barlow_twins, ../_views/asymmetric_small]
