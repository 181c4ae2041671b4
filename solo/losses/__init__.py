"""Losses, with solo-learn's names and arguments.

Each takes this rank's share of the batch and looks across ranks by itself. The mean over ranks of
what it returns is the loss of the global batch, and DDP's mean of the gradients is its gradient.
"""

from solo.losses.byol import byol_loss_func
from solo.losses.dino import DINOLoss
from solo.losses.simclr import simclr_loss_func

__all__ = ["DINOLoss", "byol_loss_func", "simclr_loss_func"]
