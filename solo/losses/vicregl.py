from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from solo import distributed
from solo.losses.barlow import gather_views, off_diagonal_squares
from solo.nn import full_precision
from solo.nn.precision import exact_matmul, widened


class VICWeights(NamedTuple):
    invariance: float = 25.0
    variance: float = 25.0
    covariance: float = 1.0


def _spread(z: Tensor, weights: VICWeights) -> Tensor:
    """The variance and covariance terms, as a mean over the K batches of (K, B, D) `z`."""
    batches, images, width = z.shape
    variance = F.relu(1 - (z.var(1) + 1e-4).sqrt()).mean()
    centred = (z - z.mean(1, keepdim=True)) / (images - 1) ** 0.5
    covariance = off_diagonal_squares(centred, centred) / (batches * width)
    return weights.variance * variance + weights.covariance * covariance


def _pairs(views: int, global_views: int) -> list[tuple[int, int]]:
    return [(a, b) for a in range(global_views) for b in range(views) if a != b]


@full_precision
def vicregl_global_loss_func(z: Tensor, global_views: int, weights: VICWeights) -> Tensor:
    """VICReg between each global view of (V, B, D) `z` and all the other views."""
    z = gather_views(z)
    distances = [F.mse_loss(z[a], z[b]) for a, b in _pairs(len(z), global_views)]
    return weights.invariance * torch.stack(distances).mean() + _spread(z, weights)


def vicregl_local_loss_func(
    patches: Sequence[Tensor],
    positions: Sequence[Tensor],
    global_views: int,
    num_matches: Sequence[int],
    weights: VICWeights,
) -> Tensor:
    """VICReg between the patches of two views that are nearest in the image, and between those
    that are nearest in their features (Bardes et al., 2022).

    Each view has (B, L, D) `patches` at (B, L, 2) `positions`. By position, only the best
    `num_matches[0]` of a global view count, and the best `num_matches[1]` of its partner.
    """
    joined = [torch.cat([widened(z), at], dim=2) for z, at in zip(patches, positions, strict=True)]
    gathered = [distributed.gather(view) for view in joined]
    z = [view[..., :-2] for view in gathered]
    at = [view[..., -2:] for view in gathered]
    by_features: dict[tuple[int, int], Tensor] = {}  # two global views need these twice
    terms = []
    for a, b in _pairs(len(z), global_views):
        for (one, other), count in zip([(a, b), (b, a)], num_matches, strict=True):
            if (one, other) not in by_features:
                by_features[one, other] = _matched(
                    z[one], z[other], z[one], z[other], None, weights
                )
            by_position = _matched(z[one], z[other], at[one], at[other], count, weights)
            terms.append(by_features[one, other] + by_position)
    return torch.stack(terms).mean()


@full_precision
def _matched(
    z: Tensor,
    other: Tensor,
    points: Tensor,
    other_points: Tensor,
    count: int | None,
    weights: VICWeights,
) -> Tensor:
    """VICReg between patches and their nearest in `other`, for the `count` that are nearest."""
    distances, nearest = _squared_distances(points.detach(), other_points.detach()).min(2)
    if count is not None and count < z.shape[1]:
        best = distances.argsort(dim=1, stable=True)[:, :count].sort(dim=1).values
        z = _picked(z, best)
        nearest = nearest.gather(1, best)
    both = torch.stack([z, _picked(other, nearest)])  # (2, B, K, D)
    invariance = weights.invariance * F.mse_loss(both[0], both[1])
    return invariance + _spread(both.transpose(1, 2).flatten(0, 1), weights)


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    centre = a.mean(1, keepdim=True)  # so that large coordinates lose no precision
    a = a - centre
    b = b - centre
    return a.square().sum(2)[..., None] + b.square().sum(2)[:, None] - 2 * exact_matmul(a, b.mT)


def _picked(z: Tensor, places: Tensor) -> Tensor:
    """By a product, since the gradient of an index is not repeatable on a GPU."""
    chosen = places[..., None] == torch.arange(z.shape[1], device=z.device)
    return exact_matmul(chosen.to(z.dtype), z)
