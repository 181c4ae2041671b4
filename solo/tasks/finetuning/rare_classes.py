"""Raising the logits of classes whose few images a network has learned by heart.

Drawing all classes equally often balances them only until the network fits its training images.
From then on it knows a rare class by those very images, and gives new ones to the large classes.
This is logit adjustment (Menon et al., 2021), in proportion to how closely the network fits.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from solo import distributed

_SHARE_OF_MARGIN = 0.4
_ENOUGH_IMAGES = 100  # a class with many more than this needs no help
_MOMENTUM = 0.95
_LEAST_LOSS = 1e-3  # below it, the margin would be that of a few batches' luck


class RunningLoss(nn.Module):
    """A moving average of the training images' cross-entropy, over all ranks and whole steps."""

    value: Tensor

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.register_buffer("value", torch.tensor([math.log(classes)]))
        self._seen: Tensor | None = None  # the sum of this step's losses, and then their count

    @torch.no_grad()
    def add(self, losses: Tensor) -> None:
        seen = torch.stack([losses.sum(), torch.ones_like(losses).sum()])
        self._seen = seen if self._seen is None else self._seen + seen

    @torch.no_grad()
    def finish_step(self) -> None:
        if self._seen is not None:
            total, count = distributed.all_sum(self._seen)
            self._seen = None
            mean = torch.where(total.isfinite(), total / count, self.value)
            self.value.add_((1 - _MOMENTUM) * (mean - self.value))


def logit_shifts(counts: np.ndarray, loss: float) -> np.ndarray:
    """What to add to each class's logit, from its number of training images.

    It is nothing until the network gives its training images' classes a probability of a half.
    """
    margin = -math.log(math.expm1(min(max(loss, _LEAST_LOSS), math.log(2))))
    rarity = np.log1p(_ENOUGH_IMAGES / np.maximum(counts, 1)) * (counts > 0)
    return _SHARE_OF_MARGIN * margin * rarity
