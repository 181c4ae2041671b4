"""What goes into a method's `compute_loss`, and what comes out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

__all__ = ["Batch", "Output", "cross_view_pairs"]

NO_LABEL = -1


class Batch(NamedTuple):
    """This rank's share of a step's images."""

    indexes: Tensor  # (B,) positions in the data set
    views: list[Tensor]  # V × (B, C, S, S), normalised; the global views come first
    targets: Tensor  # (B,) class numbers, or -1

    @classmethod
    def of(cls, batch: Sequence[Any]) -> "Batch":
        """From any loader's `(indexes, views, targets)`; `targets` may be None."""
        indexes, views, targets = batch
        views = [views] if isinstance(views, Tensor) else list(views)
        indexes = torch.as_tensor(indexes).to(views[0].device, torch.int64)
        if targets is None:
            targets = torch.full_like(indexes, NO_LABEL)
        return cls(indexes, views, targets)

    @property
    def global_views(self) -> list[Tensor]:
        """The leading views that are as large as the first."""
        return list(takewhile(lambda view: view.shape == self.views[0].shape, self.views))


@dataclass
class Output:
    """A method's result for one batch. The loss and the metrics are averaged over ranks."""

    loss: Tensor
    feats: Sequence[Tensor]  # the backbone's (B, D) features of each view, for the probe
    metrics: dict[str, Tensor | float] = field(default_factory=dict)  # logged as train_NAME
    z: Tensor | None = None  # (B, P) projections, whose spread is logged as train_z_std


def cross_view_pairs(
    students: Sequence[Tensor], teachers: Sequence[Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each teacher's view with each of the student's other views."""
    for t, teacher in enumerate(teachers):
        for s, student in enumerate(students):
            if s != t:
                yield student, teacher
