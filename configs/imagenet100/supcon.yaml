defaults: [_base, ../_methods/supcon, ../_views/strong]
method_kwargs: {proj_output_dim: 512}
optimizer: {lr: 0.5}
