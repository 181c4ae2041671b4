"""Drawing a few labels for each class. Draws do not depend on the model, so scores pair up."""

from dataclasses import dataclass

import numpy as np

from solo import rng


@dataclass(frozen=True)
class Draws:
    rows: list[np.ndarray]  # of the training set, for each draw
    share: float  # of a class's groups that one draw holds, on average


def draw_labels(members: list[np.ndarray], groups: np.ndarray, shots: int, count: int) -> Draws:
    """`count` draws with `shots` images of each class, or all that it has.

    `members` has the rows of each class. An image in several classes counts for each of them, and
    the rarest class is served first, so that few images are needed.
    """
    members = sorted((rows for rows in members if len(rows)), key=len)
    draws = []
    for number in range(count):
        priority = rng.permutation(rng.key("labels", number), len(groups))
        chosen = np.zeros(len(groups), bool)
        for rows in members:
            missing = max(shots - int(chosen[rows].sum()), 0)
            free = rows[~chosen[rows]]
            chosen[free[np.argsort(priority[free])[:missing]]] = True
        draws.append(chosen)
    shares = [len(set(groups[rows[draws[0][rows]]])) / len(set(groups[rows])) for rows in members]
    return Draws([np.flatnonzero(chosen) for chosen in draws], float(np.mean(shares)))
