"""A feature pyramid (Lin et al., 2017) over the maps of any backbone."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import FeaturePyramidNetwork
from torchvision.ops.feature_pyramid_network import ExtraFPNBlock

from solo.nn.tokens import Grid

GROUPS = 32  # of GroupNorm, as in torchvision's FCOS. A pyramid's width is a multiple of it.


class Level(NamedTuple):
    """A map of the backbone, at one input size."""

    layer: int  # the block that gives it
    width: int
    grid: Grid


def grid_at_stride(shape: tuple[int, int], stride: int) -> Grid:
    return math.ceil(shape[0] / stride), math.ceil(shape[1] / stride)


class _ToGrid(nn.Module):
    """Brings a map to another grid. A plain ViT has all of its maps at one stride.

    To enlarge a map, each cell's features are spread over finer cells by a learned projection, as
    in ViTDet (Li et al., 2022). Interpolation alone could not tell where in a patch an edge lies.
    """

    def __init__(self, level: Level, grid: Grid, channels: int) -> None:
        super().__init__()
        self.grid = grid
        self.width = level.width
        self.spread: nn.Module = nn.Identity()
        factor = round(math.sqrt(math.prod(grid) / math.prod(level.grid)))
        if factor > 1:
            self.width = channels
            project = nn.Conv2d(level.width, channels * factor**2, 1)
            self.spread = nn.Sequential(project, nn.PixelShuffle(factor))

    def forward(self, x: Tensor) -> Tensor:
        x = self.spread(x)
        return x if x.shape[2:] == self.grid else F.interpolate(x, self.grid, mode="bilinear")


class Pyramid(nn.Module):
    """From each level's (B, L, W) patch tokens to a (B, `channels`, *grid) map at each grid."""

    def __init__(
        self,
        levels: Sequence[Level],
        grids: Sequence[Grid],
        channels: int,
        extra: ExtraFPNBlock | None = None,
    ) -> None:
        super().__init__()
        self.levels = list(levels)
        resizers = [_ToGrid(*pair, channels) for pair in zip(levels, grids, strict=True)]
        self.resizers = nn.ModuleList(resizers)
        widths = [resizer.width for resizer in resizers]
        # With a norm, since the size of the features differs a hundredfold between backbones.
        self.fpn = FeaturePyramidNetwork(widths, channels, extra, partial(nn.GroupNorm, GROUPS))

    def forward(self, patches: Sequence[Tensor]) -> list[Tensor]:
        maps: dict[str, Tensor] = {}
        for level, resize, tokens in zip(self.levels, self.resizers, patches, strict=True):
            maps[str(len(maps))] = resize(tokens.unflatten(1, level.grid).permute(0, 3, 1, 2))
        return list(self.fpn(maps).values())
