"""A linear evaluation's classifiers, one for each learning rate, and their validation."""

import torch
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
    """The validation loss and accuracy of each probe, overall and for each class."""

    def __init__(self, probes: int, classes: int) -> None:
        self.classes = classes
        self.overall = probe.RunningTally(probes)
        # A row with the hits of each probe, and a last row with the number of images.
        self.class_counts = torch.zeros(probes + 1, classes, dtype=torch.int64)
        self.per_class: list[tuple[int, int]] = []  # (hits, images) of the last best probe

    def add(self, logits: list[Tensor], targets: Tensor) -> None:
        self.overall.add(torch.stack([probe.tally(scores.detach(), targets) for scores in logits]))
        correct = [scores.argmax(1) == targets for scores in logits]
        counted = torch.stack([*correct, targets != NO_LABEL]).long()
        counts = self.class_counts.to(targets.device)
        self.class_counts = counts.index_add(1, targets.clamp(min=0), counted)

    def metrics(self, rates: list[float], like: Tensor) -> tuple[int, dict[str, float]]:
        """(the best probe, the metrics). Every rank must call this. It uses up what was added."""
        sums = self.overall.take(like)
        class_counts = distributed.all_sum(self.class_counts.to(like.device)).cpu()
        self.class_counts = torch.zeros_like(self.class_counts)
        if not class_counts[-1].any():
            return 0, {}
        losses, top1, top5 = zip(*map(probe.summary, sums), strict=True)
        best = max(range(len(sums)), key=lambda i: (top1[i], -round(losses[i], 6)))
        hits = class_counts[best].tolist()
        self.per_class = list(zip(hits, class_counts[-1].tolist(), strict=True))
        accuracies = [100 * hit / count for hit, count in self.per_class if count]
        metrics = {
            "val_loss": losses[best],
            "val_acc1": top1[best],
            "val_acc5": top5[best],
            "val_mean_class_acc1": sum(accuracies) / len(accuracies),
        }
        if len(rates) > 1:
            metrics["best_lr"] = rates[best]
            for rate, accuracy in zip(rates, top1, strict=True):
                metrics[f"val_acc1_lr_{rate:g}"] = accuracy
        return best, metrics
