"""Optimizers, their parameter groups and their schedules."""

from solo.optim.lars import LARS
from solo.optim.muon import Muon

__all__ = ["LARS", "Muon"]
