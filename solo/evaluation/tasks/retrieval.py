"""Retrieval: each validation image ranks the training images by cosine. Its own class is right."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from solo.data.sources import identity
from solo.data.sources.base import NO_GROUP, Source
from solo.errors import DataError
from solo.eval.findings import Findings
from solo.evaluation import metrics
from solo.evaluation.metrics import MAP, RECALL_AT, Metric, Scores
from solo.evaluation.scoring.whole_image import ClassSheet
from solo.evaluation.tasks.base import SplitFeatures
from solo.evaluation.tasks.classes import Classes
from solo.inference.predictor import Head

_COSINES_AT_A_TIME = 1 << 22
_NEVER = -2.0  # below every cosine


class Retrieval(Classes):
    name = "retrieval"
    default_shots = ()
    uses_unlabelled = False
    allows_overlap = True  # a query never finds itself, or its own group

    def __init__(self, train: Source, val: Source, ignored: list[int]) -> None:
        super().__init__(train, val, ignored)
        self.warnings.clear()  # a gallery may hold classes that no query has
        self.metrics = [*RECALL_AT.values(), MAP]
        self.train_ids, self.val_ids = _identities(train, val)
        for label, own in set(zip(self.val_labels.tolist(), self.val_ids.tolist(), strict=True)):
            if (self.train_ids[self.members[self.names[label]]] == own).all():
                raise DataError(
                    f"A query of the class {self.names[label]} has nothing to find: "
                    "--train holds only that image, or its group. Add another, or leave it out."
                )

    def _ranked(self, features: SplitFeatures, rows: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """For some queries at a time: the cosines in falling order, and each one's class."""
        device = features.device
        gallery = F.normalize(features.train[rows].to(device), dim=1)
        labels = torch.from_numpy(self.train_labels[rows]).to(device)
        size = max(1, _COSINES_AT_A_TIME // len(rows))
        for start in range(0, len(self.val), size):
            queries = slice(start, start + size)
            cosines = F.normalize(features.val[queries].to(device), dim=1) @ gallery.T
            itself = torch.from_numpy(self.val_ids[queries, None] == self.train_ids[rows])
            cosines.masked_fill_(itself.to(device), _NEVER)
            cosines, order = cosines.sort(descending=True, stable=True)
            yield cosines, labels[order].masked_fill_(cosines == _NEVER, -1)

    def trial(self, features: SplitFeatures, rows: np.ndarray) -> tuple[Scores, None]:
        parts = []
        remaining = torch.from_numpy(self.val_labels).to(features.device)
        for cosines, found in self._ranked(features, rows):
            right = found == remaining[: len(found), None]
            remaining = remaining[len(found) :]
            ranks = torch.searchsorted(-cosines, -cosines, right=True)  # ties share the last
            precision = right.cumsum(1).gather(1, ranks - 1) / ranks
            average = (precision * right).sum(1) / right.sum(1).clamp(min=1)
            parts.append(torch.stack([*(right[:, :k].any(1) for k in RECALL_AT), average]))
        columns = zip(self.metrics, torch.cat(parts, dim=1).cpu().numpy(), strict=True)
        return {metric: metrics.mean(self.jackknife, values) for metric, values in columns}, None

    def guessing(self) -> dict[Metric, float]:
        """The gallery in a random order."""
        shares = (np.bincount(self.train_labels) / len(self.train))[self.val_labels]
        recalls = {m: float(np.mean(1 - (1 - shares) ** k)) for k, m in RECALL_AT.items()}
        return recalls | {MAP: float(shares.mean())}

    def findings(self, features: SplitFeatures, head: Head) -> Findings:
        ranked = self._ranked(features, np.arange(len(self.train)))
        firsts = [(cosines[:, 0].tolist(), found[:, 0].tolist()) for cosines, found in ranked]
        cosines, found = (np.concatenate(part) for part in zip(*firsts, strict=True))
        sheet = ClassSheet(
            self.names, self.val_labels, found, cosines, caption="{} (cosine {:.2f})"
        )
        return Findings(worst=sheet.surest_mistakes())


def _identities(train: Source, val: Source) -> list[np.ndarray]:
    """Numbers that are equal for the same image, or the same group, on both sides."""
    alone = -1 - np.arange(len(train) + len(val))
    copies = np.concatenate(identity.copies_between(train, val, by_pixels=True))
    groups = np.concatenate([train.group_ids, val.group_ids])
    keys = np.where(copies < 0, alone, copies), np.where(groups == NO_GROUP, alone, groups)
    return np.split(identity.linked(*keys), [len(train)])
