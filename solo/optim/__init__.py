"""Optimizers, their parameter groups and their schedules."""

from functools import partial
from typing import TYPE_CHECKING

from solo.lazy import submodule
from solo.optim.lars import LARS
from solo.optim.muon import Muon

__all__ = ["LARS", "Muon"]

if not TYPE_CHECKING:  # where it would hide a misspelt import
    __getattr__ = partial(submodule, __name__)
