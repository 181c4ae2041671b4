"""Saying, in plain words, when the features collapse."""

import math

from solo.errors import log

_PATIENCE = 3  # rows in succession, so that a dip in the first steps does not count
_SPREAD = 0.02  # of the spread of features that cover the sphere
_RANK = 1.5


class CollapseWatch:
    def __init__(self, width: int) -> None:
        self.width, self.low_rows = width, 0

    def look(self, row: dict[str, float], last: bool) -> None:
        if "embedding_std" not in row or self.low_rows >= _PATIENCE:
            return
        std, rank = row["embedding_std"], row["effective_rank"]
        low = std * math.sqrt(self.width) < _SPREAD or rank < _RANK
        self.low_rows = self.low_rows + 1 if low else 0
        if self.low_rows >= _PATIENCE or (low and last):
            log.warning(
                "The features have collapsed by step %d: all images get nearly the same embedding "
                "(standard deviation %.2g, effective rank %.1f of %d), so the run is not learning. "
                "Try a lower optimizer.lr, a higher momentum.base_tau or a larger batch.",
                *(row["step"], std, rank, self.width),
            )
