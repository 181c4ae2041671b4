"""What families share whose networks compute a feature map, and then pool it."""

import math
from abc import abstractmethod

from torch import Tensor, nn

from solo.backbones.families.base import Adapter, probing
from solo.nn.tokens import Grid, Tokens


class FeatureMapAdapter(Adapter):
    """A subclass says where the network splits. Each place of the map is then a patch."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__(net)
        self._grids: dict[tuple[int, ...], Grid] = {}

    @abstractmethod
    def feature_map(self, images: Tensor) -> Tensor:
        """(B, W, height, width), or (B, P + L, W) tokens."""

    @abstractmethod
    def pool(self, feature_map: Tensor) -> Tensor:
        """The rest of the network, which gives the (B, D) features."""

    def is_channels_last(self) -> bool:
        """Whether the map is (B, height, width, W) instead."""
        return False

    def num_prefix_tokens(self) -> int:
        """The number P of class and register tokens."""
        return 0

    def tokens(self, images: Tensor) -> Tokens:
        x = self.feature_map(images)
        return self.split(x, self.pool(x))

    def split(self, x: Tensor, pooled: Tensor) -> Tokens:
        prefix = self.num_prefix_tokens()
        if x.dim() == 4:
            x = x.flatten(1, 2) if self.is_channels_last() else x.flatten(2).mT
            prefix = 0
        return Tokens(pooled, x[:, :prefix], x[:, prefix:])

    def grid(self, images: Tensor) -> Grid:
        """Measured by a forward, the first time that this adapter meets a size."""
        size = tuple(images.shape[-2:])
        if size not in self._grids:
            self._grids[size] = self._measure_grid(images[:1])
        return self._grids[size]

    def _measure_grid(self, image: Tensor) -> Grid:
        with probing(self.net):
            shape = self.feature_map(image).shape
        if len(shape) == 4:
            return (shape[1], shape[2]) if self.is_channels_last() else (shape[2], shape[3])
        # A sequence of tokens has the proportions of the image.
        count = shape[1] - self.num_prefix_tokens()
        rows = round(math.sqrt(count * image.shape[-2] / image.shape[-1]))
        return rows, count // rows
