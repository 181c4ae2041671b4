"""Any module that maps images to vectors. A Sequential that pools has patch features too."""

from torch import Tensor, nn

from solo.backbones.families.feature_map import FeatureMapAdapter
from solo.errors import ConfigError


class AnyModule(FeatureMapAdapter):
    @classmethod
    def accepts(cls, net: nn.Module) -> bool:
        return isinstance(net, nn.Module)

    def feature_map(self, images: Tensor) -> Tensor:
        end = self._pooling_index()
        for layer in list(self.net)[:end]:
            images = layer(images)
        return images

    def pool(self, feature_map: Tensor) -> Tensor:
        start = self._pooling_index()
        for layer in list(self.net)[start:]:
            feature_map = layer(feature_map)
        return feature_map

    def _pooling_index(self) -> int:
        if isinstance(self.net, nn.Sequential):
            for index, layer in enumerate(self.net):
                if isinstance(layer, nn.AdaptiveAvgPool2d):
                    return index
        raise ConfigError(
            "Patch features need a backbone with forward_features and forward_head, as timm's "
            "have, or a Sequential with an AdaptiveAvgPool2d. "
            f"{type(self.net).__name__} is neither."
        )
