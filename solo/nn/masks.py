"""Which patches a network gets to see.

Masks whose sizes vary are drawn on the host, from keys that name places in the global batch. So
every shape is known without waiting for the device, and is the same on any number of GPUs.
A `side` is that of a square grid of patches, or else (rows, columns).
"""

import math

import numpy as np
import torch
from torch import Tensor

from solo import rng
from solo.config.blocks.views import as_shape
from solo.errors import ConfigError
from solo.nn.precision import widened_dtype
from solo.nn.tokens import Grid
from solo.nn.transfer import to_device

_BLOCKS = 16  # rectangles in a blockwise mask; random patches make up for what they leave
_SHAPES = 16  # `listed` gives at most this many lengths, so that compiled heads can be reused
_MIN_CONTEXT = 10  # patches, which a context of `multiblock` must exceed; fewer on a small grid
_ATTEMPTS = 20  # to place a context, before it may overlap one more target


def random_patches(noise: Tensor, ratio: float) -> tuple[Tensor, Tensor]:
    """From (B, L) random numbers: the (B, K) positions that stay, and (B, L) ones for the rest."""
    order = noise.argsort(dim=1, stable=True)
    keep = order[:, : max(1, int(noise.shape[1] * (1 - ratio)))]
    return keep, torch.ones_like(order).scatter(1, keep, 0)


def block_grid(grid: Grid, block: int) -> Grid:
    """The grid of squares of `block` patches on a side that covers `grid`."""
    return math.ceil(grid[0] / block), math.ceil(grid[1] / block)


def check_block(block: int | str, grid: Grid) -> None:
    """A single square would leave nothing to hide."""
    if isinstance(block, int) and block >= max(grid):
        raise ConfigError(
            f"method_kwargs.mask_block is {block}, but a view has {grid[0]} × {grid[1]} patches."
        )


def random_blocks(noise: Tensor, grid: Grid, block: int, ratio: float) -> tuple[Tensor, Tensor]:
    """`random_patches` in squares of `block` patches on a side, with a random number for each.

    Where the squares overhang the grid, one is cut so that every image keeps as many patches.
    """
    across = block_grid(grid, block)[1]
    rows, columns = (torch.arange(side, device=noise.device) // block for side in grid)
    order = noise[:, (rows[:, None] * across + columns).flatten()].argsort(dim=1, stable=True)
    squares = noise.shape[1]
    kept = max(1, int(squares * (1 - ratio) + 1e-9))
    keep = order[:, : order.shape[1] * kept // squares]
    return keep, torch.ones_like(order).scatter(1, keep, 0)


def rolled_block(noise: Tensor, grid: Grid, count: int) -> Tensor:
    """From (B, 3) random numbers, the (B, count) positions of a block that is filled row by row.

    Its aspect ratio is from 1/2 to 2, and it wraps around the edges of the grid.
    """
    rows, columns = grid
    aspect = 2 ** (2 * noise[:, :1] - 1) * rows / columns
    width = (count / aspect).sqrt().ceil().long().clamp(math.ceil(count / rows), columns)
    numbers = torch.arange(count, device=noise.device)
    row = (numbers // width + (noise[:, 1:2] * rows).long()) % rows
    column = (numbers % width + (noise[:, 2:] * columns).long()) % columns
    return row * columns + column


def _extent(area: np.ndarray, aspect: np.ndarray, most: Grid) -> tuple[np.ndarray, np.ndarray]:
    """`aspect` is relative to that of the grid, so that a block on a strip still has its area."""
    aspect = aspect * (most[0] / most[1])
    height = np.sqrt(area * aspect)
    width = np.sqrt(area / aspect)
    return np.rint(height).clip(1, most[0]), np.rint(width).clip(1, most[1])


def _less_one(grid: Grid) -> Grid:
    return max(grid[0] - 1, 1), max(grid[1] - 1, 1)


def _rectangles(
    height: np.ndarray,
    width: np.ndarray,
    places: np.ndarray,
    grid: Grid,
    within: Grid | None = None,
) -> np.ndarray:
    """(..., L) booleans, placed by (..., 2) random numbers, `within` so many rows and columns."""
    inside = []
    for axis, extent in enumerate((height, width)):
        lines = np.arange(grid[axis])
        start = np.floor(places[..., axis] * ((within or grid)[axis] - extent + 1))
        inside.append((lines >= start[..., None]) & (lines < (start + extent)[..., None]))
    return (inside[0][..., :, None] & inside[1][..., None, :]).reshape(*places.shape[:-1], -1)


def blockwise(
    keys: np.ndarray, side: int | Grid, chance: float, low: float, high: float
) -> np.ndarray:
    """BEiT's masks as (N, L) booleans. With `chance`, rectangles hide from `low` to `high` of an
    image's patches, and otherwise none is hidden."""
    grid = as_shape(side)
    size = math.prod(grid)
    random = rng.uniform(keys, 2 + 4 * _BLOCKS + size).astype(np.float64)
    chosen, share, blocks, noise = np.split(random, [1, 2, 2 + 4 * _BLOCKS], axis=1)
    count = np.rint(size * (low + share * (high - low))).clip(1) * (chosen < chance)
    blocks = blocks.reshape(len(keys), _BLOCKS, 4)
    area = np.minimum(4, count) + blocks[..., 0] * np.maximum(count - 4, 0)
    extent = _extent(area, 0.3 ** (2 * blocks[..., 1] - 1), grid)
    covered = _rectangles(*extent, blocks[..., 2:], grid)  # (N, blocks, L)
    # The rectangles are filled in turn, row by row, until the count is reached.
    turn = np.where(covered.any(1), covered.argmax(1) + np.arange(size) / size, _BLOCKS + noise)
    return turn.argsort(1, kind="stable").argsort(1) < count


def listed(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The flat positions of an (N, L) mask's patches, and weights that sum to 1 for each image.

    Rows of weight 0 pad them, so there is at least one.
    """
    images, places = np.nonzero(mask)
    step = math.ceil(mask.size / _SHAPES)
    padding = (0, max(1, math.ceil(len(images) / step)) * step - len(images))
    positions = images * mask.shape[1] + places
    return np.pad(positions, padding), np.pad(1 / mask.sum(1)[images], padding)


def context_and_targets(
    key: int,
    images: int,
    side: int | Grid,
    targets: int,
    target_scale: list[float],
    target_aspect: list[float],
    context_scale: list[float],
) -> tuple[np.ndarray, np.ndarray]:
    """I-JEPA's masks for a whole batch: (N, K) positions to see, and (N, targets, T) to predict.

    The batch shares the blocks' sizes, and contexts are cut to the length of the shortest.
    """
    grid = as_shape(side)
    size = math.prod(grid)
    keys = rng.split(key, np.arange(images + 1))
    ranges = np.array([target_scale, target_aspect, context_scale])
    scale, aspect, outer = ranges[:, 0] + rng.uniform(keys[:1], 3)[0] * np.diff(ranges)[:, 0]
    places = rng.uniform(keys[1:], 2 * targets + 2).reshape(images, -1, 2)
    extent = _extent(size * scale, aspect, _less_one(grid))
    hidden = _rectangles(*extent, places[:, 1:], grid)
    block = _rectangles(*_extent(size * outer, np.ones(()), grid), places[:, 0], grid)
    # Where the targets leave too little of the block, patches outside it come next.
    rank = 2 * hidden.any(1) + ~block
    length = max((rank == 0).sum(1).min(), min(math.ceil(size / 20), (rank < 2).sum(1).min()), 1)
    wanted = np.nonzero(hidden)[2].reshape(images, targets, -1)
    return rank.argsort(1, kind="stable")[:, :length], wanted


def multiblock(
    key: int,
    places: np.ndarray,
    side: int | Grid,
    targets: int,
    target_scale: list[float],
    target_aspect: list[float],
    context_scale: list[float],
) -> tuple[np.ndarray, np.ndarray]:
    """I-JEPA's masks as its authors draw them, for the images at `places` in the global batch:
    (N, L) booleans for the context, and (N, targets, T) positions to predict.

    One random number sets both the area and the aspect ratio of the batch's targets, and no block
    reaches the last row or column.
    """
    grid = as_shape(side)
    size = math.prod(grid)
    most = _less_one(grid)
    for_targets, for_context = rng.uniform(np.array([key]), 2)[0].astype(np.float64)
    area = np.floor(size * np.interp(for_targets, [0, 1], target_scale))
    target_extent = _extent(area, np.interp(for_targets, [0, 1], target_aspect), most)
    area = np.floor(size * np.interp(for_context, [0, 1], context_scale))
    context_extent = _extent(area, np.ones(()), most)

    keys = rng.split(rng.key(key, "places"), places)
    corners = rng.uniform(keys, 2 * targets).reshape(len(keys), targets, 2)
    hidden = _rectangles(*target_extent, corners, grid, within=most)
    context = np.zeros((len(keys), size), bool)
    too_few = min(_MIN_CONTEXT, size // 16)
    pending = np.arange(len(keys))
    for attempt in range(_ATTEMPTS * targets + 1):
        avoided = targets - attempt // _ATTEMPTS  # where nothing fits, one target less each time
        corner = rng.uniform(rng.split(rng.key(key, attempt), places[pending]), 2)
        block = _rectangles(*context_extent, corner, grid, within=most)
        context[pending] = block & ~hidden[pending, :avoided].any(1)
        pending = pending[context[pending].sum(1) <= too_few]
        if not len(pending):
            break
    return context, np.nonzero(hidden)[2].reshape(len(keys), targets, -1)


def cut_to_shortest(visible: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The (N, K) positions of (N, L) booleans. Each row keeps as many of its first positions as
    the shortest row with the same number in `groups` has, and is padded with -1."""
    shortest = np.full(groups.max() + 1, visible.shape[1])
    np.minimum.at(shortest, groups, visible.sum(1))
    lengths = shortest[groups]
    positions = (~visible).argsort(1, kind="stable")[:, : lengths.max()]
    return np.where(np.arange(lengths.max()) < lengths[:, None], positions, -1)


def padded(positions: np.ndarray, length: int) -> np.ndarray:
    """(..., K) positions, followed by -1 up to `length`."""
    padding = [(0, 0)] * (positions.ndim - 1) + [(0, length - positions.shape[-1])]
    return np.pad(positions, padding, constant_values=-1)


def largest_target(side: int | Grid, scale: list[float], aspect: list[float]) -> int:
    """The most patches that a target block of I-JEPA has."""
    grid = as_shape(side)
    area = np.array(math.prod(grid) * scale[1])
    heights, widths = _extent(area, np.linspace(aspect[0], aspect[1], 257), grid)
    return int((heights * widths).max())


def sent(array: np.ndarray, like: Tensor) -> Tensor:
    """On the device of `like`, without waiting for it. Floats get at least its precision."""
    dtype = widened_dtype(like.dtype) if array.dtype.kind == "f" else None
    return to_device(array, like.device, dtype)
