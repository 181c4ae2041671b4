defaults: [_base]
name: fast-simclr
method: simclr
method_kwargs:
  proj_hidden_dim: auto
  proj_output_dim: 128
  temperature: 0.1
  feature_loss_weight: 2
optimizer: {global_batch_size: 192}  # more negatives gain more than more steps do
