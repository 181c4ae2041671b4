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
from PIL import Image
from torch import Tensor

from solo.config.blocks.views import Shape
from solo.data.augment.supervised import working_shape
from solo.data.decode.values import full_scale

OVERLAP = 0.25  # of a tile, at least
_LOGITS_AT_A_TIME = 1 << 20
_BICUBIC = Image.Resampling.BICUBIC
BICUBIC_REACH = 2  # pixels of the coarser image

# Gets the top row, the left column and the (classes, rows, columns) logits of a part of an image.
Watcher = Callable[[int, int, Tensor], None]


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
    pixels: np.ndarray,
    scale: float,
    tile: Shape,
    run: Callable[[Tensor], Tensor],
    batch_size: int,
    watch: Watcher | None = None,
) -> np.ndarray:
    """The class of each pixel. Beside the image and its mask, it holds one batch of tiles.

    Args:
        pixels: an H×W×C image, as it was decoded.
        scale: as in `working_shape`.
        run: maps (B, height, width, C) tiles on the CPU, with values from 0 to 255, to their
            (B, classes, rows, columns) logits.
        batch_size: the most tiles that `run` gets at a time.
        watch: is shown the logits of all pixels, a part at a time.
    """
    [resized] = working_shape(np.array([pixels.shape[:2]]), scale, tile).tolist()
    tiles = tiles_of(pixels.shape, scale, tile)
    mask = None
    for first in range(0, len(tiles), batch_size):
        batch = tiles[first : first + batch_size]
        cut = [_cut(pixels, resized, (y.start, x.start), tile) for y, x in batch]
        logits = run(torch.from_numpy(np.stack(cut)))
        if mask is None:
            mask = np.empty(pixels.shape[:2], np.min_scalar_type(logits.shape[1]))
        for (y, x), own in zip(batch, logits, strict=True):
            _fill(mask, own, y, x, watch)
    assert mask is not None
    return mask


def mask_of(logits: Tensor, shape: tuple[int, ...], watch: Watcher | None = None) -> np.ndarray:
    """As `segment`, from (classes, rows, columns) logits that cover all of an image of `shape`."""
    mask = np.empty(shape[:2], np.min_scalar_type(len(logits)))
    [y], [x] = (spans(length, 1, 1) for length in shape[:2])
    _fill(mask, logits, y, x, watch)
    return mask


def _cut(pixels: np.ndarray, resized: Shape, corner: Shape, tile: Shape) -> np.ndarray:
    """One tile of the resized image, from the pixels under it alone, with values from 0 to 255."""
    steps = np.divide(pixels.shape[:2], resized)
    starts, stops = steps * corner, np.minimum(steps * np.add(corner, tile), pixels.shape[:2])
    reach = BICUBIC_REACH * np.maximum(steps, 1) + 1
    firsts, lasts = np.maximum(starts - reach, 0).astype(int), (stops + reach).astype(int)
    window = pixels[firsts[0] : lasts[0], firsts[1] : lasts[1]]
    (top, left), (bottom, right) = starts - firsts, stops - firsts
    planes = []
    for plane in window.transpose(2, 0, 1):
        if plane.dtype != np.uint8:
            plane = plane * np.float32(255 / full_scale(plane))
        # Pillow rounds between its two passes, and would choose their order by the sizes.
        across = Image.fromarray(plane).resize(
            (tile[1], len(plane)), _BICUBIC, (left, 0, right, len(plane))
        )
        planes.append(np.asarray(across.resize(tile[::-1], _BICUBIC, (0, top, tile[1], bottom))))
    cut = np.dstack(planes)
    return cut.clip(0, 255) if pixels.dtype == np.uint16 else cut


def _fill(mask: np.ndarray, logits: Tensor, y: Span, x: Span, watch: Watcher | None) -> None:
    """With the best class of the bilinearly interpolated logits, a strip of rows at a time."""
    owned = mask[y.owned, x.owned]
    if not owned.size:
        return
    rows, columns = (
        (span.places * count - 0.5).clip(0, count - 1)
        for span, count in zip((y, x), logits.shape[1:], strict=True)
    )
    lines = max(_LOGITS_AT_A_TIME // (len(logits) * len(columns)), 1)
    for first in range(0, len(rows), lines):
        cells = rows[first : first + lines]
        top, bottom = int(cells[0]), int(cells[-1]) + 2
        # Across first, while there are few rows: to pick whole rows is much faster.
        strip = _interpolated(_interpolated(logits[:, top:bottom], columns, 2), cells - top, 1)
        owned[first : first + lines] = strip.max(0).indices.cpu().numpy()  # faster than argmax
        if watch:
            watch(y.owned.start + first, x.owned.start, strip)


def _interpolated(logits: Tensor, cells: np.ndarray, dim: int) -> Tensor:
    """At these fractional positions along `dim`."""
    positions = torch.from_numpy(cells).to(logits.device)
    before = positions.long()
    after = (before + 1).clamp(max=logits.shape[dim] - 1)
    weights = (positions - before).to(logits.dtype).view(-1, *[1] * (2 - dim))
    return logits.index_select(dim, before).lerp_(logits.index_select(dim, after), weights)
