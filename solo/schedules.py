"""Schedules: pure functions of the step, which counts from 0."""

import math
from collections.abc import Sequence

__all__ = ["cosine", "linear", "span", "staircase"]


def linear(start: float, end: float, step: float, steps: float) -> float:
    """From `start` at step 0 to `end` at `steps`, and `end` from there on."""
    return end if step >= steps else start + (end - start) * step / steps


def cosine(start: float, end: float, step: float, steps: float) -> float:
    """Half a cosine from `start` at step 0 to `end` at `steps`, and `end` from there on."""
    if step >= steps:
        return end
    return end + (start - end) * (1 + math.cos(math.pi * step / steps)) / 2


def span(epochs: float | str, auto: tuple[float, float]) -> tuple[float, float]:
    """A length in epochs that may be `auto`, as (epochs, the largest share of the run)."""
    return auto if isinstance(epochs, str) else (epochs, 1.0)


def staircase(start: float, factor: float, step: float, milestones: Sequence[float]) -> float:
    """`start`, multiplied by `factor` at each milestone."""
    return start * factor ** sum(step >= milestone for milestone in milestones)
