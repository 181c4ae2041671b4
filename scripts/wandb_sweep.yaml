# From the checkout: wandb sweep scripts/wandb_sweep.yaml, then the `wandb agent` line that it prints.
program: main_pretrain.py
method: bayes
metric: {name: val_knn_acc1, goal: maximize}
parameters:
  optimizer.lr: {distribution: log_uniform_values, min: 0.001, max: 0.03}
  method_kwargs.temperature: {values: [0.1, 0.2, 0.5]}
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - --config=quickstart
  - wandb.enabled=true
  - auto_resume.enabled=false
  - ${args}
