"""A linear evaluation's classifiers, one for each rate, and their validation class by class."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from solo import distributed
from solo.batch import NO_LABEL
from solo.eval import probe


class ProbeGrid(nn.ModuleList):
    """Called, it is the probe that did best in the last validation."""

    best = 0

    def forward(self, feats: Tensor) -> Tensor:
        return self[self.best](feats)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.best)

    def set_extra_state(self, state: Tensor) -> None:
        self.best = int(state)


class ClassTally:
    def __init__(self, probes: int, classes: int) -> None:
        # For each probe: its `tally`, then the hits of each class, then the images of each.
        self.sums = torch.zeros(probes, 4 + 2 * classes, dtype=torch.float64)
        self.classes = classes
        self.per_class: list[tuple[int, int]] = []  # (hits, images) of the last best probe

    def add(self, logits: list[Tensor], targets: Tensor) -> None:
        members = F.one_hot(targets.clamp(min=0), self.classes) * (targets != NO_LABEL)[:, None]
        rows = []
        for scores in logits:
            hits = (members * (scores.argmax(1) == targets)[:, None]).sum(0)
            rows.append(torch.cat([probe.tally(scores.detach(), targets), hits, members.sum(0)]))
        self.sums = self.sums.to(targets.device) + torch.stack(rows)

    def metrics(self, rates: list[float], like: Tensor) -> tuple[int, dict[str, float]]:
        """(the best probe, the metrics). Every rank must call this. It uses up what was added."""
        sums = distributed.all_sum(self.sums.to(like.device)).cpu()
        self.sums = torch.zeros_like(self.sums)
        if not sums[0, 3]:
            return 0, {}
        found = [probe.summary(row[:4]) for row in sums]
        best = max(range(len(found)), key=lambda i: (found[i][1], -round(found[i][0], 6)))
        metrics = dict(zip(("val_loss", "val_acc1", "val_acc5"), found[best], strict=True))
        hits, images = sums[best, 4:].long().view(2, -1).tolist()
        self.per_class = list(zip(hits, images, strict=True))
        shares = [100 * hit / count for hit, count in self.per_class if count]
        metrics["val_mean_class_acc1"] = sum(shares) / len(shares)
        if len(rates) > 1:
            metrics["best_lr"] = rates[best]
            metrics |= {f"val_acc1_lr_{r:g}": f[1] for r, f in zip(rates, found, strict=True)}
        return best, metrics
