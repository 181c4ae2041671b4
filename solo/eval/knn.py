"""Weighted k-nearest-neighbour classification, as in the DINO paper."""

import torch
import torch.nn.functional as F
from torch import Tensor

from solo.eval.probe import hits
from solo.nn import full_precision

_QUERIES, _BANK_ROWS = 1024, 32768  # compared at a time: 128 MiB of similarities


@full_precision
def neighbours(queries: Tensor, bank: Tensor, k: int, distance: str) -> tuple[Tensor, Tensor]:
    """Each query's k nearest rows of `bank`: (cosine or minus the distance, position).

    The bank goes to the queries' device in pieces, so it may be larger than that device.
    """
    cosine = distance == "cosine"
    queries = F.normalize(queries, dim=1) if cosine else queries
    scores = queries.new_empty((len(queries), 0))
    positions = scores.long()
    for start in range(0, len(bank), _BANK_ROWS):
        piece = bank[start : start + _BANK_ROWS].to(queries)
        piece = F.normalize(piece, dim=1) if cosine else piece
        found = [
            (part @ piece.T if cosine else -torch.cdist(part, piece)).topk(min(k, len(piece)))
            for part in queries.split(_QUERIES)
        ]
        scores = torch.cat([scores, torch.cat([f.values for f in found])], 1)
        positions = torch.cat([positions, torch.cat([f.indices for f in found]) + start], 1)
        scores, best = scores.topk(min(k, scores.shape[1]))
        positions = positions.gather(1, best)
    return scores, positions


def knn_hits(
    bank: Tensor,
    bank_labels: Tensor,
    queries: Tensor,
    labels: Tensor,
    k: int = 20,
    temperature: float = 0.07,
    distance: str = "cosine",
) -> Tensor:
    """The numbers of top-1 and top-5 hits. A neighbour's vote weighs exp(cosine / temperature),
    or the inverse of its Euclidean distance."""
    if not len(queries):
        return labels.new_zeros(2)
    scores, positions = neighbours(queries, bank, k, distance)
    cosine = distance == "cosine"
    weights = (scores / temperature).softmax(1) if cosine else 1 / (1e-5 - scores)
    return voted_hits(weights, bank_labels.to(queries.device)[positions], labels)


def voted_hits(weights: Tensor, voters: Tensor, labels: Tensor) -> Tensor:
    """Top-1 and top-5 hits of (M,) `labels`, from their neighbours' (M, k) weights and labels."""
    total, classes = labels.new_zeros(2), int(max(voters.max(), labels.max())) + 1
    for weight, voter, label in zip(
        *(t.split(_QUERIES) for t in (weights, voters, labels)), strict=True
    ):
        votes = weight.new_zeros((len(label), classes)).scatter_add_(1, voter, weight)
        total += hits(votes.masked_fill(votes == 0, -torch.inf), label)
    return total


def knn_accuracy(
    bank: Tensor,
    bank_labels: Tensor,
    queries: Tensor,
    labels: Tensor,
    k: int = 20,
    temperature: float = 0.07,
    distance: str = "cosine",
) -> tuple[float, float]:
    """Top-1 and top-5 accuracy in percent, of (M, D) `queries` against the (N, D) `bank`."""
    top1, top5 = knn_hits(bank, bank_labels, queries, labels, k, temperature, distance).tolist()
    return 100 * top1 / len(labels), 100 * top5 / len(labels)
