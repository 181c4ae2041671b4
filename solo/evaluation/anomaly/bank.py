"""The bank: a few of the good images' patches, so chosen that every other one is near one of them.

This is PatchCore's greedy coreset (Roth et al., 2022), with many choices for each pass over the
patches, and in a buffer of fixed size.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from solo.inference.anomaly import nearest
from solo.progress import activity

DEFAULT_SIZE = 10_000
_THINNING = 8  # it keeps one in so many patches, and its buffer holds so many banks
_KEPT_ANYWAY = 2048  # patches, of a few images
_CANDIDATES = 1024  # the farthest patches, from which one round chooses
_NEARLY = 0.7  # a choice has at least this share of the largest squared distance
_EQUAL = 1e-5  # a squared distance that rounding may give
_ROWS = 1024  # that are compared at a time
_SPACED_FROM = 10  # neighbours
_LEAST_SPACING = 0.01


def size_for(patches: int, most: int) -> int:
    return min(max(patches // _THINNING, _KEPT_ANYWAY), most)


def build_bank(batches: Iterable[Tensor], size: int, device: torch.device) -> Tensor:
    """At most `size` rows of the (N, D) `batches`. It does not matter where those are cut."""
    buffer = None
    filled = 0
    for batch in batches:
        if buffer is None:
            capacity = (_THINNING + 1) * max(size, _KEPT_ANYWAY)
            buffer = torch.empty(capacity, batch.shape[1], device=device)
        while len(batch):
            if filled == len(buffer):
                kept = coreset(buffer, size)
                buffer[: len(kept)], filled = kept, len(kept)
            taken, batch = batch[: len(buffer) - filled], batch[len(buffer) - filled :]
            buffer[filled : filled + len(taken)] = taken
            filled += len(taken)
    assert buffer is not None
    with activity("Choosing the bank's patches"):
        return coreset(buffer[:filled], size)


def coreset(patches: Tensor, size: int) -> Tensor:
    """Each next row is nearly the farthest from those before it. Equal rows are taken once."""
    chosen = [0]
    squares = _squared_distances(patches, patches[:1])
    while len(chosen) < size:
        largest, candidates = squares.topk(min(_CANDIDATES, len(squares)))
        floor = max(_NEARLY * float(largest[-1]), _EQUAL)
        picks = _farthest_first(patches[candidates], largest, floor, size - len(chosen))
        if not picks:
            break
        new = candidates.cpu()[picks].tolist()
        chosen += new
        squares = squares.minimum(_squared_distances(patches, patches[new]))
        squares[new] = 0
    return patches[chosen]


def _farthest_first(candidates: Tensor, squares: Tensor, floor: float, most: int) -> list[int]:
    between = torch.cdist(candidates, candidates).square_().fill_diagonal_(0).cpu().numpy()
    remaining = squares.cpu().numpy().copy()
    picks: list[int] = []
    while len(picks) < most and remaining.max() > floor:
        picks.append(int(remaining.argmax()))
        np.minimum(remaining, between[picks[-1]], out=remaining)
    return picks


def _squared_distances(patches: Tensor, centres: Tensor) -> Tensor:
    """From each patch to the nearest centre."""
    lengths = centres.square().sum(1)
    parts = [
        torch.addmm(lengths, part, centres.T, alpha=-2).amin(1) + part.square().sum(1)
        for part in patches.split(_ROWS)
    ]
    return torch.cat(parts)


def spacing_of(bank: Tensor) -> Tensor:
    """Each patch's mean distance from its neighbours. Among nearly equal patches, as of a blank
    background, that would make the least change look like a defect, so it has a floor."""
    parts = [nearest(part, bank, _SPACED_FROM + 1)[0] for part in bank.split(_ROWS)]
    distances = torch.cat(parts)
    spacing = distances[:, 1:].sum(1) / max(distances.shape[1] - 1, 1)
    return spacing.maximum(spacing.quantile(0.5) / 2).clamp(min=_LEAST_SPACING)
