"""A light decoder for semantic segmentation, after Semantic FPN (Kirillov et al., 2019)."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from solo.nn.pyramid import Level, Pyramid, grid_at_stride


class MaskDecoder(nn.Module):
    """Maps the patch tokens of `levels` to (B, classes, rows, columns) logits, at a stride of 4.

    Args:
        levels: the backbone's maps, one for each of `strides`.
        shape: the height and width of the input.
    """

    strides = (4, 8, 16, 32)

    def __init__(
        self, levels: Sequence[Level], shape: tuple[int, int], classes: int, channels: int
    ) -> None:
        super().__init__()
        grids = [grid_at_stride(shape, stride) for stride in self.strides]
        self.pyramid = Pyramid(levels, grids, channels)
        self.logits = nn.Conv2d(channels, classes, 1)

    def forward(self, patches: Sequence[Tensor]) -> Tensor:
        *finer, total = (F.relu(level) for level in self.pyramid(patches))
        for level in reversed(finer):
            total = level + F.interpolate(total, level.shape[2:], mode="bilinear")
        return self.logits(total)
