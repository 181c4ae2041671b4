"""Laying out a few hundred feature vectors on a grid, with similar ones close together."""

import math

import torch
from torch import Tensor

_PERPLEXITY = 30
_STEPS = 400
_EXAGGERATED_STEPS = 100
_EXAGGERATION = 12


def tsne(feats: Tensor) -> Tensor:
    """(N, 2) points from 0 to 1, by exact t-SNE (van der Maaten and Hinton, 2008)."""
    centred = (feats - feats.mean(0)).float()
    if len(feats) <= 3 or feats.shape[1] < 2 or centred.abs().max() < 1e-7:
        return torch.zeros(len(feats), 2)
    centred /= centred.norm(dim=1).mean()
    affinities = _affinities(centred)
    points = centred @ torch.linalg.svd(centred, full_matrices=False).Vh[:2].T
    points *= 1e-4 / points[:, 0].std()
    velocity = torch.zeros_like(points)
    for step in range(_STEPS):
        exaggeration = _EXAGGERATION if step < _EXAGGERATED_STEPS else 1
        kernel = torch.cdist(points, points).square_().add_(1).reciprocal_().fill_diagonal_(0)
        forces = (exaggeration * affinities - kernel / kernel.sum()) * kernel
        gradient = forces.sum(1, keepdim=True) * points - forces @ points
        velocity = 0.8 * velocity - len(points) / exaggeration * gradient
        points += velocity
    points -= points.amin(0)
    return points / points.amax(0).clamp(min=1e-12)


def _affinities(feats: Tensor) -> Tensor:
    """Gaussian neighbour probabilities. Bisection gives each row the same perplexity."""
    distances = torch.cdist(feats, feats).square_().fill_diagonal_(math.inf)
    wanted = math.log(min(_PERPLEXITY, (len(feats) - 1) / 3))
    log_precision = torch.zeros(len(feats), 1)
    for halving in range(14):
        rows = (-distances * log_precision.exp()).softmax(1)
        too_wide = torch.special.entr(rows).sum(1, keepdim=True) > wanted
        log_precision += torch.where(too_wide, 8.0, -8.0) / 2**halving
    return (rows + rows.T) / (2 * len(feats))


def snapped(points: Tensor, columns: int, lines: int) -> list[tuple[int, int]]:
    """A (line, column) of its own for each of the (N, 2) points, which lie from 0 to 1.

    The grid is halved again and again. Where a half is full, points spill into the other.
    """
    places = (points * torch.tensor([lines, columns])).tolist()
    cells = [(0, 0)] * len(points)

    def place(members: list[int], spans: list[range]) -> None:
        if not members:
            return
        axis = int(len(spans[1]) > len(spans[0]))
        span = spans[axis]
        if len(span) == 1:
            cells[members[0]] = (spans[0][0], spans[1][0])
            return
        first, second = span[: len(span) // 2], span[len(span) // 2 :]
        across = len(spans[1 - axis])
        members = sorted(members, key=lambda member: places[member][axis])
        count = sum(places[member][axis] < second.start for member in members)
        count = max(min(count, len(first) * across), len(members) - len(second) * across)
        for part, half in ((members[:count], first), (members[count:], second)):
            place(part, [spans[0], half] if axis else [half, spans[1]])

    place(list(range(len(points))), [range(lines), range(columns)])
    return cells
