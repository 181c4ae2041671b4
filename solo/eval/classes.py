"""A linear evaluation's classifiers, one for each learning rate, and their validation."""

import torch
from torch import Tensor, nn

from solo import distributed
from solo.batch import NO_LABEL
from solo.eval import probe


class ProbeGrid(nn.ModuleList):
    """Called, it is the probe whose learning rate was chosen at the last validation."""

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

    def best(self, rates: list[float], like: Tensor, balanced: bool) -> int | None:
        """The most accurate probe, or None if there was no image. It uses up what was added.

        On few images many tie. The middle of their `rates` is the farthest from those that fail.
        """
        counts = self._take(like)[1]
        if not counts[-1].any():
            return None
        accuracies = _balanced_accuracies(counts) if balanced else counts[:-1].sum(1).tolist()
        highest = max(accuracies) - 1e-9
        tied = sorted((i for i, a in enumerate(accuracies) if a > highest), key=rates.__getitem__)
        return tied[len(tied) // 2]

    def metrics(
        self, rates: list[float], like: Tensor, chosen: int | None = None
    ) -> tuple[int, dict[str, float]]:
        """(the reported probe, the metrics). Every rank must call it. It uses up what was added.

        Args:
            rates: each probe's learning rate, if there are several.
            like: a tensor on the model's device.
            chosen: the probe to report. By default it is the best on these very images.
        """
        sums, class_counts = self._take(like)
        if not class_counts[-1].any():
            return 0, {}
        losses, top1, top5 = zip(*map(probe.summary, sums), strict=True)
        best = max(range(len(sums)), key=lambda i: (top1[i], -round(losses[i], 6)))
        best = best if chosen is None else chosen
        self.per_class = list(zip(*class_counts[[best, -1]].tolist(), strict=True))
        balanced = _balanced_accuracies(class_counts)[best]
        metrics = {
            "val_loss": losses[best],
            "val_acc1": top1[best],
            "val_acc5": top5[best],
            "val_balanced_acc": balanced,
            "val_mean_class_acc1": balanced,
        }
        if len(rates) > 1:
            metrics["best_lr"] = rates[best]
            for rate, accuracy in zip(rates, top1, strict=True):
                metrics[f"val_acc1_lr_{rate:g}"] = accuracy
        return best, metrics

    def _take(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The sums and the counts of all ranks."""
        sums = self.overall.take(like)
        class_counts = distributed.all_sum(self.class_counts.to(like.device)).cpu()
        self.class_counts = torch.zeros_like(self.class_counts)
        return sums, class_counts


def _balanced_accuracies(class_counts: Tensor) -> list[float]:
    present = class_counts[:, class_counts[-1] > 0].double()
    return (100 * present[:-1] / present[-1]).mean(1).tolist()
