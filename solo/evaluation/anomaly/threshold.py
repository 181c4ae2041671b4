"""A threshold from held-out good images, by a rule that holds for any number of them.

If a new good part is like the n held-out ones, it scores above all of them with a chance of
1 / (n + 1), and so on down their ranks. This is split conformal prediction. The images of one part
share that part's weight.
"""

import math

import numpy as np

DEFAULT_FALSE_ALARMS = 0.05
_USUAL_SHARE = 0.2  # of the good parts are held out,
_PLENTY = 25  # but no more than this many for each false alarm among them
_ROUNDING = 1e-9


def parts_needed(false_alarms: float) -> int:
    """The fewest held-out parts with which the rule can keep to this rate."""
    return math.ceil(1 / false_alarms - 1 - _ROUNDING)


def parts_to_hold_out(parts: int, false_alarms: float) -> int:
    """At least half of the parts stay for the bank."""
    usual = min(round(_USUAL_SHARE * parts), math.ceil(_PLENTY / false_alarms))
    return min(max(parts_needed(false_alarms), usual, 1), parts // 2)


def threshold_for(scores: np.ndarray, parts: np.ndarray, false_alarms: float) -> float:
    """The lowest of `scores` that a new good image exceeds with a chance of `false_alarms` at most.

    `parts` numbers the images that belong together. With too few, it is the highest score.
    """
    _, numbers, sizes = np.unique(parts, return_inverse=True, return_counts=True)
    order = np.argsort(scores, kind="stable")
    covered = np.cumsum(1 / sizes[numbers[order]]) / (len(sizes) + 1)
    rank = min(int(np.searchsorted(covered, 1 - false_alarms - _ROUNDING)), len(scores) - 1)
    return float(scores[order[rank]])
