"""Self-supervised methods. Each is a LightningModule built from a config."""

from solo.batch import Batch, Output, cross_view_pairs
from solo.config.registry import METHODS, Needs
from solo.methods.base import BaseMethod, register
from solo.methods.byol import BYOL
from solo.methods.dino import DINO
from solo.methods.linear import LinearModel
from solo.methods.simclr import SimCLR

__all__ = [
    "BYOL",
    "DINO",
    "METHODS",
    "BaseMethod",
    "Batch",
    "LinearModel",
    "Needs",
    "Output",
    "SimCLR",
    "cross_view_pairs",
    "register",
]
