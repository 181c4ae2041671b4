"""Heat maps of anomalies, on one scale for all images."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from solo.inference.anomaly import AnomalySpec

# Cold below the threshold, which is the level 128, and warm from there on.
_COLOURS = {0: (10, 10, 50), 127: (60, 130, 220), 128: (255, 230, 60), 255: (220, 20, 30)}
PALETTE = np.stack(
    [np.interp(range(256), list(_COLOURS), band) for band in zip(*_COLOURS.values(), strict=True)],
    axis=1,
).astype(np.uint8)


def enlarged(grid: Tensor, shape: tuple[int, ...]) -> Tensor:
    """(rows, columns) values -> one for each pixel of an image of this `shape`."""
    return F.interpolate(grid[None, None], tuple(shape[:2]), mode="bilinear")[0, 0]


def heat(patch_scores: Tensor, spec: AnomalySpec) -> Tensor:
    """0 for a usual good patch or less, 0.5 at the threshold, and at most 1."""
    low, high = spec.heat_range
    return ((patch_scores - low) / (high - low)).clamp(0, 1)


def heat_map(grid: Tensor, shape: tuple[int, ...], spec: AnomalySpec) -> Image.Image:
    """From (rows, columns) scores. Its values are 255 times the heat, with a palette."""
    levels = enlarged(heat(grid, spec), shape).mul_(255).round_().to(torch.uint8)
    image = Image.fromarray(levels.numpy())
    image.putpalette(PALETTE.tobytes())
    return image
