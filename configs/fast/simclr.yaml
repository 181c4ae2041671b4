defaults: [_base]
name: fast-simclr
method: simclr
method_kwargs: {proj_hidden_dim: auto, proj_output_dim: 128, temperature: 0.15}
