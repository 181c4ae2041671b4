"""One validation's sums and features. Its metrics are the same on any number of ranks."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from solo import distributed
from solo.batch import NO_LABEL
from solo.config.schema import KNN
from solo.eval import knn as search
from solo.eval import probe
from solo.eval.balance import balanced_accuracy
from solo.eval.bank import FeatureBank

_LABEL_BYTES = 8


def _largest_share(images: int, batch_size: int, ranks: int) -> int:
    """The most rows that one rank gets when batches are dealt out in turn."""
    return min(images, math.ceil(images / (batch_size * ranks)) * batch_size)


def validation_bytes(
    knn: KNN,
    width: int,
    train_images: int,
    val_images: int,
    *,
    batch_size: int = 1,
    ranks: int = 1,
    itemsize: int = 4,
) -> int:
    """The peak memory of kNN validation on each device, apart from the model's forward pass.

    Args:
        width: the length of a feature vector.
        batch_size: images in one rank's validation batch.
        itemsize: bytes of a stored feature: 8 in a float64 model, and otherwise 4.
    """
    if not knn.enabled or not val_images:
        return 0
    rows = sum(_largest_share(images, batch_size, ranks) for images in (train_images, val_images))
    stored = rows * (width * itemsize + _LABEL_BYTES)
    shape = search.BlockShape.of(val_images, train_images)
    # Features and similarities exist up to three and two times while a block replaces the last.
    blocks = (3 * (shape.bank + shape.queries) * width + 2 * shape.queries * shape.bank) * itemsize
    # Every rank's top k: gathered, joined, and sorted twice.
    merging = 5 * ranks * shape.queries * min(knn.k, train_images) * (itemsize + _LABEL_BYTES)
    return stored + blocks + merging


class Validation:
    """The probe's sums, and this rank's share of the kNN bank and of the queries."""

    def __init__(self, knn: KNN, width: int) -> None:
        self.knn = knn
        self.width = width
        self.tally = probe.RunningTally()
        self.bank = FeatureBank()
        self.queries = FeatureBank()
        self.leaves_one_out = False  # the queries are their own bank
        # Whether kNN was right on each labelled query of this rank, in the last validation.
        self.knn_hits = np.zeros(0, bool)
        self._probe_hits: list[Tensor] = []  # for each batch, its labels and its top-1 hits

    def reserve(self, train_images: int, val_images: int, batch_size: int) -> None:
        """Say how many images all ranks will see together, so that each allocates its share in
        one piece. The memory is taken with the first batch, and given back by `metrics`."""
        ranks = distributed.world_size()
        self.bank.reserved = _largest_share(train_images, batch_size, ranks)
        self.queries.reserved = _largest_share(val_images, batch_size, ranks)

    def add_to_bank(self, feats: Tensor, targets: Tensor) -> None:
        self.bank.add(feats, targets)

    def add(self, feats: Tensor, logits: Tensor | None, targets: Tensor) -> None:
        """Rows without a label are not counted."""
        if logits is not None:
            self.tally.add(probe.tally(logits.detach(), targets))
            self._probe_hits.append(torch.stack([targets, logits.argmax(1) == targets]))
        if self.knn.enabled:
            self.queries.add(feats, targets)
        if self.leaves_one_out:
            self.bank.add(feats, targets)

    def metrics(self, like: Tensor) -> dict[str, float]:
        """Every rank must call this, even one that saw no image. It uses up what was added.

        `like` gives the device and the type of the features.
        """
        metrics: dict[str, float] = {}
        sums = self.tally.take(like)
        if sums[-1]:
            metrics |= zip(("val_loss", "val_acc1", "val_acc5"), probe.summary(sums), strict=True)
            metrics["val_balanced_acc"] = self._balanced_accuracy()
        self._probe_hits = []
        if self.knn.enabled:
            metrics |= self._knn_metrics(like)
            self.bank.clear()
            self.queries.clear()
        return metrics

    def _balanced_accuracy(self) -> float:
        own = torch.cat(self._probe_hits, dim=1).cpu() if self._probe_hits else torch.zeros(2, 0)
        labels, hits = np.concatenate(distributed.gather_objects(own.long().numpy()), axis=1)
        return balanced_accuracy(labels[labels != NO_LABEL], hits[labels != NO_LABEL])

    def _knn_metrics(self, like: Tensor) -> dict[str, float]:
        """Every rank looks for all queries in its share of the bank, and the top k are merged."""
        own_counts = [self.bank.labelled(), self.queries.labelled()]
        counts = distributed.gather(torch.tensor([own_counts], device=like.device))
        bank_rows, query_rows = counts.sum(0).tolist()
        if not bank_rows or not query_rows:
            return {}
        ranks = distributed.world_size()
        k = min(self.knn.k + self.leaves_one_out, bank_rows)
        distance = self.knn.distance_func
        shape = search.BlockShape.of(query_rows, bank_rows)
        results = []  # (3, queries): the labels, and the top-1 and top-5 hits
        owners = []
        for queries, labels, owner in self._all_queries(shape.queries, counts[:, 1].cpu(), like):
            own = search.nearest(queries, self.bank, k, distance, shape)
            scores = distributed.gather(own.scores).chunk(ranks)
            voters = distributed.gather(own.keys).chunk(ranks)
            found = search.merge(list(map(search.Neighbours, scores, voters)), k)
            if self.leaves_one_out:
                found = search.without_self(found, labels)
            weights = search.vote_weights(found.scores, self.knn.temperature, distance)
            hits = search.voted_hits_of_each(weights, found.keys, labels)
            results.append(torch.cat([labels[None], hits]))
            owners.append(owner)
        classes, top1, top5 = torch.cat(results, dim=1).cpu().numpy()
        self.knn_hits = top1[np.concatenate(owners) == distributed.rank()].astype(bool)
        return {
            "val_knn_acc1": 100 * int(top1.sum()) / query_rows,
            "val_knn_acc5": 100 * int(top5.sum()) / query_rows,
            "val_knn_balanced_acc": balanced_accuracy(classes, top1),
        }

    def _all_queries(
        self, block_size: int, shares: Tensor, like: Tensor
    ) -> Iterator[tuple[Tensor, Tensor, np.ndarray]]:
        """The labelled queries of all ranks, about `block_size` at a time, with each one's rank.

        `shares` has the number of queries on each rank.
        """
        size = max(1, block_size // distributed.world_size())
        dtype = torch.promote_types(like.dtype, torch.float32)
        empty = torch.empty((0, self.width), dtype=dtype, device=like.device)
        own_blocks = search.blocks(self.queries, size, empty)
        for done in range(0, int(shares.max()), size):
            feats, labels = next(own_blocks, (empty, empty[:, 0].long()))
            feats = feats[: len(labels)]
            owners = np.repeat(np.arange(len(shares)), (shares - done).clamp(0, size).numpy())
            yield distributed.gather_uneven(feats), distributed.gather_uneven(labels), owners
