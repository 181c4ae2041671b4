defaults: [_base, ../_methods/mocov2plus, ../_views/weak]
