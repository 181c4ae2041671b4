"""The linear probe: a classifier that reads features and never changes them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from solo.batch import NO_LABEL
from solo.nn import full_precision


class Probe(nn.Linear):
    """Starts from zero, so that it takes no random numbers from the rest of the model."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    # In float16 its gradient could overflow, and the labels would then decide which steps the
    # scaler skips.
    @full_precision
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input)


def hits(scores: Tensor, targets: Tensor) -> Tensor:
    """How many of the (N,) targets have the highest of their (N, K) scores, and one of the five
    highest. Of equal scores the lower class comes first, on any device."""
    own = scores.gather(1, targets.clamp(min=0)[:, None])
    earlier = torch.arange(scores.shape[1], device=scores.device) < targets[:, None]
    place = ((scores > own) | ((scores == own) & earlier)).sum(1)
    counts = (targets != NO_LABEL) & (own[:, 0] > -torch.inf)
    return torch.stack([((place < k) & counts).sum() for k in (1, 5)])


def tally(logits: Tensor, targets: Tensor) -> Tensor:
    """Sums over the labelled rows: (cross-entropy, top-1 hits, top-5 hits, rows)."""
    loss = F.cross_entropy(logits, targets, ignore_index=NO_LABEL, reduction="sum")
    return torch.cat(
        [loss[None], hits(logits.detach(), targets), (targets != NO_LABEL).sum()[None]]
    )


def summary(sums: Tensor) -> tuple[float, float, float]:
    """A `tally` as (mean loss, top-1 %, top-5 %)."""
    loss, top1, top5, rows = sums.tolist()
    return loss / rows, 100 * top1 / rows, 100 * top5 / rows
