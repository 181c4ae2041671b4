"""From a config as it was asked to a Plan, in which every key has its value."""

from solo.plan.resolve import Plan, resolve
from solo.plan.weights import StartingWeights

__all__ = ["Plan", "StartingWeights", "resolve"]
