defaults: [_base]
name: fast-byol
method: byol
method_kwargs: {proj_hidden_dim: auto, proj_output_dim: 64, pred_hidden_dim: auto}
momentum: {schedule: constant}
