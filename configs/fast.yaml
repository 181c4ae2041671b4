# The most accuracy that we know how to get from a budget. Give data.train_path, and max_steps.
defaults: [fast/simclr]
name: fast
