defaults: [_base]
name: fast-dinov2
method: dinov2
backbone: {kwargs: {reg_tokens: 0, global_pool: avg, fc_norm: false}}
method_kwargs:
  proj_hidden_dim: auto
  proj_output_dim: 64
  num_prototypes: 512
  koleo_weight: 0.5
  patch_loss_weight: 0.3
  patch_embed_rate: 1
momentum: {schedule: constant}
optimizer: {layer_decay: null}
