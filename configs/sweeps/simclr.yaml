# A grid: every rate with every temperature.
base: cifar10/simclr
overrides: {max_epochs: 10, scheduler.warmup_epochs: 1, knn_eval.enabled: true}
grid:
  optimizer.lr: [0.1, 0.4]
  method_kwargs.temperature: [0.1, 0.2]
