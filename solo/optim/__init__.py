"""Optimizers, their parameter groups and their schedules."""

from solo.optim.lars import LARS

__all__ = ["LARS"]
