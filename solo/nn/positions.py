"""Position embeddings on a grid of patches: fixed ones, and learned ones at another size."""

import torch
import torch.nn.functional as F
from torch import Tensor

from solo.nn.tokens import Grid

# Libraries resize positions in different ways, and weights give their source's features only in
# its way. These are timm's, transformers' and DINO's.
RESIZINGS = ("antialiased", "plain", "offset")


def sincos(side: int | Grid, dim: int, like: Tensor) -> Tensor:
    """(L, dim) sines and cosines of the column, then of the row, with `like`'s dtype and device.

    `side` is the side of a square grid, or (height, width).
    """
    rows, columns = (side, side) if isinstance(side, int) else side
    dtype = torch.promote_types(like.dtype, torch.float32)
    steps = torch.arange(max(rows, columns, dim), device=like.device, dtype=dtype)
    quarter = -(-dim // 4)
    angles = steps[: max(rows, columns), None] * 10000 ** (-steps[:quarter] / quarter)
    waves = torch.cat([angles.sin(), angles.cos()], dim=1)
    of_column = waves[None, :columns].expand(rows, -1, -1)
    of_row = waves[:rows, None].expand(-1, columns, -1)
    return torch.cat([of_column, of_row], dim=2).flatten(0, 1)[:, :dim].to(like.dtype)


def resize_positions(
    positions: Tensor, old: tuple[int, ...], new: tuple[int, ...], resizing: str
) -> Tensor:
    """(L, W) embeddings on the grid `old`, resized bicubically to the grid `new`."""
    planes = positions.to(torch.promote_types(positions.dtype, torch.float32))
    planes = planes.unflatten(0, old).permute(2, 0, 1)
    if torch.is_grad_enabled() and positions.requires_grad:
        # Bicubic resizing has no deterministic backward on CUDA. It is linear along each axis, so
        # resizing an identity matrix gives a matrix that does the same, and needs no gradient.
        vertical = _resizing_matrix(old[0], new[0], resizing, planes)
        horizontal = _resizing_matrix(old[1], new[1], resizing, planes)
        with torch.autocast("cpu" if planes.is_meta else planes.device.type, enabled=False):
            planes = vertical @ planes @ horizontal.T
    else:
        planes = _interpolate(planes, new, resizing, offsets=(0.1, 0.1))
    return planes.flatten(1).T.to(positions.dtype)


def _resizing_matrix(old: int, new: int, resizing: str, like: Tensor) -> Tensor:
    """(new, old). It is made on the device, so that a step copies nothing from the host."""
    identity = torch.eye(old, dtype=like.dtype, device=like.device)
    return _interpolate(identity[None], (new, old), resizing, offsets=(0.1, 0.0))[0]


def _interpolate(
    planes: Tensor, size: tuple[int, ...], resizing: str, offsets: tuple[float, float]
) -> Tensor:
    """(C, height, width) at `size`. DINO's way adds `offsets` to the size, and scales by that."""
    if resizing == "offset":
        factors = [(size[axis] + offsets[axis]) / planes.shape[axis + 1] for axis in (0, 1)]
        return F.interpolate(planes[None], scale_factor=factors, mode="bicubic")[0]
    antialias = resizing == "antialiased"
    return F.interpolate(planes[None], size, mode="bicubic", antialias=antialias)[0]
