"""The training loop: Lightning's Trainer, its callbacks, its batches and compiling."""
