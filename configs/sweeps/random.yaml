# Random search on the shipped sample, with two seeds for each draw. It runs on a laptop.
base: quickstart
random:
  samples: 4
  space:
    optimizer.lr: {log_uniform: [1e-3, 3e-2]}
    method_kwargs.temperature: {uniform: [0.05, 0.5]}
    method_kwargs.proj_output_dim: [64, 256]
seeds: [0, 1]
