defaults: [_base, ../_methods/simclr, ../_views/strong]
method_kwargs: {proj_hidden_dim: 4096, proj_output_dim: 512}
optimizer: {lr: 0.3}
