"""A mask for an image of any size, from overlapping tiles.

In the middle of their overlap, one tile's logits fade linearly into the next one's, which leaves no
seam. A pixel so depends on at most two tiles along each axis. The last of them answers for it, and
the others are kept until then: one line of tiles along the image's shorter side.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from solo.config.blocks.views import Shape
from solo.data.augment.supervised import working_shape
from solo.data.decode.values import full_scale

OVERLAP = 0.25  # of a tile, at least. Neighbours are blended over just that much.
_LOGITS_AT_A_TIME = 1 << 20
_BICUBIC = Image.Resampling.BICUBIC
BICUBIC_REACH = 2  # pixels of the coarser image

# Gets the top row, the left column and the (classes, rows, columns) logits of a part of an image.
Watcher = Callable[[int, int, Tensor], None]


class Span(NamedTuple):
    """One tile, along one axis."""

    number: int
    start: int  # in the resized image
    owned: slice  # the image's own pixels for which it answers
    places: np.ndarray  # of their centres, as fractions of the tile
    # The first of those pixels are blended with the tile before.
    places_before: np.ndarray  # as fractions of that tile
    weights_before: np.ndarray  # which fall from 1 to 0


def spans(length: int, resized: int, tile: int) -> list[Span]:
    """Evenly spaced tiles along a side of `length` pixels, which is resized to `resized`."""
    count = 1 + math.ceil((resized - tile) / (tile * (1 - OVERLAP)))
    starts = (np.arange(count) * (resized - tile) // max(count - 1, 1)).tolist()
    centres = (np.arange(length) + 0.5) * resized / length
    fade = tile * OVERLAP
    fade_starts = [-fade, *((a + b + tile - fade) / 2 for a, b in itertools.pairwise(starts))]
    edges = [*np.searchsorted(centres, fade_starts).tolist(), length]
    found = []
    for number, start in enumerate(starts):
        owned = slice(edges[number], edges[number + 1])
        weights = 1 - (centres[owned] - fade_starts[number]) / fade
        is_blended = weights > 0
        places = (centres[owned] - start) / tile
        before = (centres[owned][is_blended] - starts[number - 1]) / tile
        found.append(Span(number, start, owned, places, before, weights[is_blended]))
    return found


def tiles_of(shape: tuple[int, ...], scale: float, tile: Shape) -> list[tuple[Span, Span]]:
    """Row by row, or column by column if that keeps neighbours closer together."""
    resized = working_shape(np.array([shape[:2]]), scale, tile)[0].tolist()
    rows, columns = map(spans, shape[:2], resized, tile)
    if len(columns) > len(rows):
        return [(y, x) for x in columns for y in rows]
    return [(y, x) for y in rows for x in columns]


def segment(
    pixels: np.ndarray,
    scale: float,
    tile: Shape,
    run: Callable[[Tensor], Tensor],
    batch_size: int,
    watch: Watcher | None = None,
) -> np.ndarray:
    """The class of each pixel.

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
    in_a_line = 1 + min(span.number for span in tiles[-1])
    kept: dict[tuple[int, int], Tensor] = {}  # the latest logits, by their tile's row and column
    mask = None
    for first in range(0, len(tiles), batch_size):
        batch = tiles[first : first + batch_size]
        cut = [_cut(pixels, resized, (y.start, x.start), tile) for y, x in batch]
        logits = run(torch.from_numpy(np.stack(cut)))
        if mask is None:
            mask = np.empty(pixels.shape[:2], np.min_scalar_type(logits.shape[1]))
        for (y, x), own in zip(batch, logits, strict=True):
            kept[y.number, x.number] = own.clone()  # a view would keep its whole batch
            rows, columns = ((max(span.number - 1, 0), span.number) for span in (y, x))
            block = [[kept[row, column] for column in columns] for row in rows]
            _fill(mask, block, y, x, watch)
            if len(kept) > in_a_line + 1:
                del kept[next(iter(kept))]
    assert mask is not None
    return mask


def mask_of(logits: Tensor, shape: tuple[int, ...], watch: Watcher | None = None) -> np.ndarray:
    """As `segment`, from (classes, rows, columns) logits that cover all of an image of `shape`."""
    mask = np.empty(shape[:2], np.min_scalar_type(len(logits)))
    [y], [x] = (spans(length, 1, 1) for length in shape[:2])
    _fill(mask, [[logits] * 2] * 2, y, x, watch)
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


def _fill(
    mask: np.ndarray, block: Sequence[Sequence[Tensor]], y: Span, x: Span, watch: Watcher | None
) -> None:
    """Give a tile's pixels their best class, a strip of rows at a time.

    `block` has the logits of two rows of two tiles, and ends with the tile's own.
    """
    owned = mask[y.owned, x.owned]
    if not owned.size:
        return
    above, beside = block
    lines = max(_LOGITS_AT_A_TIME // (len(beside[1]) * len(x.places)), 1)
    for first in range(0, len(y.places), lines):
        part = slice(first, first + lines)
        strip = _strip(beside, y.places[part], x)
        if len(places := y.places_before[part]):
            _blend(strip, _strip(above, places, x), y.weights_before[part], 1)
        owned[part] = strip.max(0).indices.cpu().numpy()  # faster than argmax
        if watch:
            watch(y.owned.start + first, x.owned.start, strip)


def _strip(pair: Sequence[Tensor], places: np.ndarray, x: Span) -> Tensor:
    """Of a tile and its left neighbour: the logits of its pixels in the rows at these `places`."""
    left, own = pair
    rows = _cells(places, own.shape[1])
    top, bottom = int(rows[0]), int(rows[-1]) + 2
    # Across first, while there are few rows: to pick whole rows is much faster.
    across = _interpolated(own[:, top:bottom], _cells(x.places, own.shape[2]), 2)
    before = _interpolated(left[:, top:bottom], _cells(x.places_before, own.shape[2]), 2)
    _blend(across, before, x.weights_before, 2)
    return _interpolated(across, rows - top, 1)


def _cells(places: np.ndarray, count: int) -> np.ndarray:
    """From fractions of a tile to fractional positions among its `count` rows or columns."""
    return (places * count - 0.5).clip(0, count - 1)


def _blend(logits: Tensor, before: Tensor, weights: np.ndarray, dim: int) -> None:
    """Mix `before` into the start of `logits` along `dim`, in place."""
    shares = torch.from_numpy(weights).to(logits).view(len(weights), *[1] * (2 - dim))
    logits.narrow(dim, 0, len(weights)).lerp_(before, shares)


def _interpolated(logits: Tensor, cells: np.ndarray, dim: int) -> Tensor:
    """Linearly, at these fractional positions along `dim`."""
    positions = torch.from_numpy(cells).to(logits.device)
    before = positions.long()
    after = (before + 1).clamp(max=logits.shape[dim] - 1)
    weights = (positions - before).to(logits.dtype).view(len(cells), *[1] * (2 - dim))
    return logits.index_select(dim, before).lerp_(logits.index_select(dim, after), weights)
