"""What a run writes: its folder, checkpoints, metrics, loggers and the console."""
