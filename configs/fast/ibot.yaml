defaults: [_base]
name: fast-ibot
method: ibot
method_kwargs: {proj_hidden_dim: auto, proj_output_dim: 64, num_prototypes: 512}
