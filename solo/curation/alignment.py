"""Finding the part of one picture that another shows.

Pictures are stretched to squares. A box is (2, 2): for rows and then for columns, where the part
starts and ends, as fractions of the side.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

WHOLE = torch.tensor([[0.0, 1.0], [0.0, 1.0]])
CELLS = 16  # on a side, at which edges are compared
_TRIM = 0.07  # of a side; up to two of these are cut from each end, and three from both
_SPANS = torch.tensor([(a * _TRIM, 1 - b * _TRIM) for a in range(3) for b in range(3) if a + b < 4])
CROPS = torch.stack(torch.broadcast_tensors(_SPANS[:, None], _SPANS[None]), 2).flatten(0, 1)
_LOWEST = torch.tensor([-0.05, 0.75])  # of a box's start and end
_HIGHEST = torch.tensor([0.25, 1.05])


def _windows(spans: Tensor, cells: int, side: int, blur: Tensor | float = 0.0) -> Tensor:
    """(..., cells, side) weights that resample the (..., 2) `spans` of one axis.

    `blur` is the least standard deviation of a cell's weights, as a fraction of the span.
    """
    lengths = (spans[..., 1:] - spans[..., :1]) * side
    centres = spans[..., :1] * side + lengths * (torch.arange(cells) + 0.5) / cells
    widths = lengths * torch.as_tensor(blur).clamp(min=0.45 / cells)
    distances = (torch.arange(side) + 0.5 - centres[..., None]).div_(widths[..., None])
    return distances.square_().clamp_(max=40).mul_(-0.5).softmax(-1)


def resampled(pixels: Tensor, boxes: Tensor, cells: int, blur: Tensor | float = 0.0) -> Tensor:
    """(B, side, side) -> (B, cells, cells) of the part in each box. `blur` may be (B, 2, 1)."""
    down, across = _windows(boxes, cells, pixels.shape[-1], blur).unbind(-3)
    return down @ pixels.float() @ across.mT


@functools.cache
def smoothing(cells: int, width: float) -> Tensor:
    """(cells, cells): a Gaussian filter along one axis, with a deviation of `width` cells."""
    return _windows(WHOLE[0], cells, cells, width / cells)


def _by_root(contrasts: Tensor) -> Tensor:
    """Strong edges count by their root, so that one horizon or border does not decide alone."""
    return contrasts * (contrasts.abs() + 4).rsqrt()


def edges(grids: Tensor) -> Tensor:
    """(..., cells, cells) -> (..., D) unit vectors."""
    down = grids.diff(dim=-2)
    across = grids.diff(dim=-1)
    parts = [down[..., 1:] + down[..., :-1], across[..., 1:, :] + across[..., :-1, :]]
    slopes = torch.cat([part.flatten(-2) - part.mean((-2, -1))[..., None] for part in parts], -1)
    return F.normalize(_by_root(slopes), dim=-1)


def edges_of_crops(pixels: Tensor) -> Tensor:
    """(B, side, side) -> (B, len(CROPS), D)"""
    windows = _windows(_SPANS, CELLS, pixels.shape[-1]).flatten(0, 1)
    grids = (windows @ pixels.float() @ windows.T).unflatten(2, (-1, CELLS))
    return edges(grids.unflatten(1, (-1, CELLS)).transpose(2, 3).flatten(1, 2))


def refined(
    outer: Tensor, inner: Tensor, boxes: Tensor, steps: int, blur: Tensor | float = 0.0
) -> Tensor:
    """Move `boxes` so that these parts of `outer` match the (B, cells, cells) grids `inner`.

    These are Gauss-Newton steps (Lucas and Kanade, 1981), on pictures without their shading.
    """
    cells = inner.shape[-1]
    smooth = smoothing(cells, 3)

    def unshaded(grids: Tensor) -> Tensor:
        contrasts = _by_root(grids - smooth @ grids @ smooth.T)
        return F.normalize(contrasts.flatten(1)).view_as(grids)

    wanted = unshaded(inner)
    places = (torch.arange(cells) + 0.5) / cells
    ends = torch.stack([1 - places, places])  # how far each cell moves with the start and the end
    for _ in range(steps):
        found = unshaded(resampled(outer, boxes, cells, blur))
        down, across = torch.gradient((found + wanted) / 2, dim=(1, 2))
        slopes = torch.cat([down[:, None] * ends[:, :, None], across[:, None] * ends[:, None]], 1)
        slopes = slopes.flatten(2)
        normal = slopes @ slopes.mT + 1e-5 * torch.eye(4)
        moves = torch.linalg.solve(normal, slopes @ (wanted - found).flatten(1)[..., None])
        boxes = boxes + moves.view(-1, 2, 2).clamp(-1, 1) * boxes.diff() / cells
        boxes = boxes.clamp(_LOWEST, _HIGHEST)
    return boxes
