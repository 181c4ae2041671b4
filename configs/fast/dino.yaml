defaults: [_base]
name: fast-dino
method: dino
method_kwargs:
  proj_hidden_dim: auto
  proj_output_dim: 64
  num_prototypes: 512
  center_momentum: 0.0  # a running mean would lag behind features that change this quickly
momentum: {schedule: constant}
