"""COCO's average precision of one class, with its jackknife replicates.

It equals `COCOeval.accumulate`, which is too slow to run again for each left-out block.
"""

import numpy as np
from pycocotools.cocoeval import Params

_RECALLS = Params("bbox").recThrs  # 101, from 0 to 1
_CELLS_AT_A_TIME = 1 << 21


def average_precision(is_hit: np.ndarray, blocks: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """The (1 + blocks,) replicates. Those without any object are NaN.

    Args:
        is_hit: (M,) for each predicted box, the most confident first.
        blocks: (M,) the jackknife's block of its image.
        objects: (1 + blocks,) the replicates of the number of true objects.
    """
    values = np.where(objects > 0, 0.0, np.nan)
    size = int(is_hit.sum())
    if not size:
        return values
    # The curve rises only at hits, so each box is counted with the next hit.
    length = np.flatnonzero(is_hit)[-1] + 1
    is_hit, replicates = is_hit[:length], blocks[:length] + 1
    bins = np.cumsum(is_hit) - is_hit
    all_seen = np.flatnonzero(is_hit) + 1
    chunk = max(_CELLS_AT_A_TIME // size, 1)
    for first in range(0, len(objects), chunk):
        own = objects[first : first + chunk]
        is_out = (replicates >= first) & (replicates < first + len(own))
        cells = (replicates - first) * size + bins
        hits_out, seen_out = (
            np.bincount(cells[rows], minlength=len(own) * size).reshape(-1, size).cumsum(1)
            for rows in (is_out & is_hit, is_out)
        )
        hits = np.arange(1, size + 1) - hits_out
        values[first : first + chunk] += _area(hits, all_seen - seen_out, own.clip(min=1))
    return values


def _area(hits: np.ndarray, seen: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """For each row of running counts: the mean of the best precision from each recall on."""
    count, size = hits.shape
    best = np.maximum.accumulate((hits / seen.clip(min=1))[:, ::-1], axis=1)[:, ::-1]
    # The fewest hits whose recall, rounded as pycocotools rounds it, reaches each of `_RECALLS`.
    needed = np.floor(_RECALLS * objects[:, None])
    needed += needed / objects[:, None] < _RECALLS
    rows = np.arange(count)[:, None]
    apart = rows * (int(objects.max()) + size + 1)  # so that one search serves all rows
    places = np.searchsorted((hits + apart).ravel(), needed.astype(np.int64) + apart) - rows * size
    return np.asarray(np.where(places < size, best[rows, places.clip(max=size - 1)], 0).mean(1))
