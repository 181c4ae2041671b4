"""torchvision's FCOS (Tian et al., 2019) over a feature pyramid, at one input size."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchvision.models.detection.fcos import FCOS, FCOSHead
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from solo.nn.precision import widened
from solo.nn.pyramid import Level, Pyramid, grid_at_stride

BACKGROUND = -1  # as a location's class
IGNORED = -2
_ALL_STRIDES = (8, 16, 32, 64, 128)
_FIRST_DISTANCE = 2.0  # in strides. From 0, half of the outputs would start behind the ReLU.


class Locations(NamedTuple):
    """The L cells of all levels, the finest first."""

    centres: Tensor  # (L, 2) x and y in the input's pixels
    strides: Tensor  # (L, 1)
    per_level: list[int]

    @classmethod
    def of(cls, shape: tuple[int, int]) -> "Locations":
        centres = []
        strides = []
        for stride in _ALL_STRIDES:
            grid = grid_at_stride(shape, stride)
            ys, xs = (
                (torch.arange(cells) + 0.5) * side / cells
                for cells, side in zip(grid, shape, strict=True)
            )
            centres.append(torch.cartesian_prod(ys, xs).flip(1))
            strides.append(torch.full((len(centres[-1]), 1), float(stride)))
        return cls(torch.cat(centres), torch.cat(strides), [len(level) for level in centres])


class Predictions(NamedTuple):
    """For each location."""

    logits: Tensor  # (B, L, classes)
    distances: Tensor  # (B, L, 4) in strides, to the box's left, top, right and bottom
    centreness: Tensor  # (B, L) logits


class Detector(nn.Module):
    """Maps the patch tokens of `levels` to `Predictions`.

    Args:
        levels: the backbone's maps, one for each of `strides`.
        shape: the height and width of the input.
        convs: the layers in each of the head's two branches.
    """

    strides = _ALL_STRIDES[:3]
    centres: Tensor
    steps: Tensor

    def __init__(
        self,
        levels: Sequence[Level],
        shape: tuple[int, int],
        classes: int,
        channels: int,
        convs: int,
    ) -> None:
        super().__init__()
        grids = [grid_at_stride(shape, stride) for stride in self.strides]
        self.pyramid = Pyramid(levels, grids, channels, LastLevelP6P7(channels, channels))
        self.fcos = FCOSHead(channels, 1, classes, convs)
        nn.init.constant_(self.fcos.regression_head.bbox_reg.bias, _FIRST_DISTANCE)
        locations = Locations.of(shape)
        sides = torch.tensor(shape[::-1])
        self.register_buffer("centres", locations.centres / sides, persistent=False)
        self.register_buffer("steps", locations.strides / sides, persistent=False)

    def forward(self, patches: Sequence[Tensor]) -> Predictions:
        found = {name: widened(x) for name, x in self.fcos(self.pyramid(patches)).items()}
        centreness = found["bbox_ctrness"].squeeze(2)
        return Predictions(found["cls_logits"], found["bbox_regression"], centreness)

    def decode(self, predictions: Predictions) -> tuple[Tensor, Tensor]:
        """(B, L, 4) corners as fractions of the image's sides, and (B, L, classes) confidences."""
        before, after = predictions.distances.chunk(2, dim=2)
        corners = [self.centres - before * self.steps, self.centres + after * self.steps]
        chances = predictions.logits.sigmoid() * predictions.centreness.sigmoid()[..., None]
        return torch.cat(corners, dim=2).clamp(0, 1), chances.sqrt()


class _Matches(nn.Module):
    """In the place of FCOS's head, it makes `compute_loss` return each location's box."""

    out_channels = 0

    def compute_loss(self, *arguments: Any) -> Any:
        return arguments[-1]


class Assignment:
    """Which box each location is to find, by torchvision's rule. It runs in the loader, so that a
    training step has fixed shapes and never waits for the device."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.locations = centres, strides, _ = Locations.of(shape)
        self.anchors = torch.cat([centres - strides / 2, centres + strides / 2], dim=1)
        self.fcos = FCOS(_Matches(), 1, head=_Matches())

    def __call__(self, corners: Tensor, classes: Tensor, ignored: Tensor) -> tuple[Tensor, Tensor]:
        """Each location's class, and its (L, 4) distances, which are 1 where it has no box.

        Args:
            corners: (M, 4) boxes in the input's pixels.
            classes: (M,)
            ignored: (I, 4) regions in which a location without a box is no background either.
        """
        centres, strides, per_level = self.locations
        [matched] = self.fcos.compute_loss([{"boxes": corners}], {}, [self.anchors], per_level)
        is_ignored = (_distances(centres[:, None], ignored) > 0).all(2).any(1)
        labels = torch.where(is_ignored, IGNORED, BACKGROUND)
        distances = torch.ones(len(centres), 4)
        found = matched >= 0
        labels[found] = classes[matched[found]]
        distances[found] = _distances(centres[found], corners[matched[found]]) / strides[found]
        return labels, distances


def _distances(centres: Tensor, corners: Tensor) -> Tensor:
    return torch.cat([centres - corners[..., :2], corners[..., 2:] - centres], dim=-1)
