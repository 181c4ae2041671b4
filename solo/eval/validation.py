"""One validation's sums and features. Its metrics are the same on any number of ranks."""

import torch
from torch import Tensor

from solo import distributed
from solo.batch import NO_LABEL
from solo.config.schema import KNN
from solo.eval import probe
from solo.eval.knn import knn_hits
from solo.nn.precision import widened

Labelled = list[tuple[Tensor, Tensor]]


class Validation:
    def __init__(self, knn: KNN, width: int) -> None:
        self.knn, self.width = knn, width
        self.sums = torch.zeros(4, dtype=torch.float64)
        self.bank: Labelled = []
        self.queries: Labelled = []

    def add_to_bank(self, feats: Tensor, targets: Tensor) -> None:
        self.bank.append((widened(feats.detach()), targets))

    def add(self, feats: Tensor, logits: Tensor | None, targets: Tensor) -> None:
        """Rows without a label are not counted."""
        if logits is not None:
            self.sums = self.sums.to(logits.device) + probe.tally(logits.detach(), targets)
        if self.knn.enabled:
            self.queries.append((widened(feats.detach()), targets))

    def metrics(self, like: Tensor) -> dict[str, float]:
        """Every rank must call this, even one that saw no image. It uses up what was added.

        `like` gives the device and the type of the features.
        """
        metrics: dict[str, float] = {}
        sums = distributed.all_sum(self.sums.to(like.device))
        self.sums = torch.zeros_like(self.sums)
        if sums[-1]:
            metrics |= zip(("val_loss", "val_acc1", "val_acc5"), probe.summary(sums), strict=True)
        if self.knn.enabled:
            bank, bank_labels = map(distributed.gather_uneven, self._taken(self.bank, like))
            queries, labels = self._taken(self.queries, like)
            if len(bank):
                settings = self.knn.k, self.knn.temperature, self.knn.distance_func
                found = knn_hits(bank, bank_labels, queries, labels, *settings)
                found = torch.cat([found, found.new_tensor([len(labels)])])
                top1, top5, rows = distributed.all_sum(found).tolist()
                if rows:
                    metrics |= {
                        "val_knn_acc1": 100 * top1 / rows,
                        "val_knn_acc5": 100 * top5 / rows,
                    }
        return metrics

    def _taken(self, parts: Labelled, like: Tensor) -> tuple[Tensor, Tensor]:
        none = widened(like.new_empty((0, self.width)))
        feats = torch.cat([none, *(feats for feats, _ in parts)])
        labels = torch.cat([none.new_empty(0).long(), *(labels for _, labels in parts)])
        parts.clear()
        return feats[labels != NO_LABEL], labels[labels != NO_LABEL]
