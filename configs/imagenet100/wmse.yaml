defaults: [_base, ../_methods/wmse, ../_views/wmse]
