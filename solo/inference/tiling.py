"""A mask for an image of any size, from overlapping tiles.

As in U-Net (Ronneberger et al., 2015), each pixel gets the answer of the tile whose centre is
nearest. So no logits are kept beyond one batch of tiles.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from solo.config.blocks.views import Shape
from solo.data.augment.supervised import working_shape
from solo.data.augment.views import ByPillow
from solo.data.tiles import by_pillow

OVERLAP = 0.25  # of a tile, at least
_LOGITS_AT_A_TIME = 1 << 22


class Span(NamedTuple):
    """One tile, along one axis."""

    start: int  # in the resized image
    owned: slice  # the image's own pixels for which it answers
    places: np.ndarray  # of their centres, as fractions of the tile


def spans(length: int, resized: int, tile: int) -> list[Span]:
    """Evenly spaced tiles along a side of `length` pixels, which is resized to `resized`."""
    count = 1 + math.ceil((resized - tile) / (tile * (1 - OVERLAP)))
    starts = np.arange(count) * (resized - tile) // max(count - 1, 1)
    centres = (np.arange(length) + 0.5) * resized / length
    edges = [0, *np.searchsorted(centres, (starts[:-1] + starts[1:] + tile) / 2).tolist(), length]
    return [
        Span(start, slice(first, stop), (centres[first:stop] - start) / tile)
        for start, (first, stop) in zip(starts.tolist(), itertools.pairwise(edges), strict=True)
    ]


def tiles_of(shape: tuple[int, ...], scale: float, tile: Shape) -> list[tuple[Span, Span]]:
    resized = working_shape(np.array([shape[:2]]), scale, tile)[0].tolist()
    rows, columns = map(spans, shape[:2], resized, tile)
    return list(itertools.product(rows, columns))


def segment(
    pixels: np.ndarray, scale: float, tile: Shape, run: Callable[[Tensor], Tensor], batch_size: int
) -> np.ndarray:
    """The class of each pixel.

    Args:
        pixels: an H×W×C image, as it was decoded.
        scale: as in `working_shape`.
        run: maps (B, height, width, C) tiles on the CPU, with values from 0 to 255, to their
            (B, classes, rows, columns) logits.
        batch_size: the most tiles that `run` gets at a time.
    """
    height, width = working_shape(np.array([pixels.shape[:2]]), scale, tile)[0].tolist()
    resized = pixels
    if pixels.dtype != np.uint8 or pixels.shape[:2] != (height, width):
        [resized] = by_pillow(ByPillow((height, width), "whole", 1.0, None), pixels)
    tiles = tiles_of(pixels.shape, scale, tile)
    mask = None
    for first in range(0, len(tiles), batch_size):
        batch = tiles[first : first + batch_size]
        cut = [resized[y.start : y.start + tile[0], x.start : x.start + tile[1]] for y, x in batch]
        logits = run(torch.from_numpy(np.stack(cut)))
        if mask is None:
            mask = np.empty(pixels.shape[:2], np.min_scalar_type(logits.shape[1]))
        for (y, x), own in zip(batch, logits, strict=True):
            _fill(mask[y.owned, x.owned], own, y.places, x.places)
    assert mask is not None
    return mask


def _fill(mask: np.ndarray, logits: Tensor, ys: np.ndarray, xs: np.ndarray) -> None:
    """With the best class of the bilinearly interpolated logits, a strip of rows at a time."""
    lines = max(_LOGITS_AT_A_TIME // max(len(logits) * len(xs), 1), 1)
    for first in range(0, len(ys), lines):
        strip = _interpolated(_interpolated(logits, ys[first : first + lines], 1), xs, 2)
        mask[first : first + lines] = strip.max(0).indices.cpu().numpy()  # faster than argmax


def _interpolated(logits: Tensor, places: np.ndarray, dim: int) -> Tensor:
    last = logits.shape[dim] - 1
    cells = torch.from_numpy(places * (last + 1) - 0.5).clamp(0, last).to(logits.device)
    before = cells.long()
    after = (before + 1).clamp(max=last)
    weights = (cells - before).to(logits.dtype).view(-1, *[1] * (2 - dim))
    return logits.index_select(dim, before).lerp(logits.index_select(dim, after), weights)
