method: swav
method_kwargs:
  proj_hidden_dim: 2048
  proj_output_dim: 128
  num_prototypes: 3000
  temperature: 0.1
  sk_epsilon: 0.05
  queue_size: 3840
  epoch_queue_starts: 50
  freeze_prototypes_epochs: 2
optimizer: {lr: 0.6, weight_decay: 1e-6}
