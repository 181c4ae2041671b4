"""The backbones that timm lacks."""

import torch.nn.functional as F
from torch import Tensor, nn


class _ConvBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.bn(self.conv(x)), inplace=True)


class _Pooled(nn.Module):
    """Split as timm's models are, into a feature map and its pooling."""

    def forward_features(self, images: Tensor) -> Tensor:
        raise NotImplementedError

    def forward_head(self, feature_map: Tensor) -> Tensor:
        return feature_map.mean((2, 3))

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))


class SmallCNN(_Pooled):
    """Four convolutions and average pooling: small enough for a laptop."""

    num_features = 256

    def __init__(self, in_chans: int = 3) -> None:
        super().__init__()
        widths = in_chans, 32, 64, 128, 256
        self.blocks = nn.Sequential(*map(_ConvBlock, widths, widths[1:], (1, 2, 2, 2)))

    def forward_features(self, images: Tensor) -> Tensor:
        return self.blocks(images)


def _wide_norm(width: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(width, eps=1e-3, momentum=1e-3)


class _WideBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, drop_rate: float) -> None:
        super().__init__()
        # As in solo-learn, whose weights must give the same features, a block that halves the
        # resolution starts without an activation.
        self.bn1 = _wide_norm(inputs) if inputs in (outputs, 16) else None
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
        self.bn2 = _wide_norm(outputs)
        self.drop = nn.Dropout(drop_rate)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.convShortcut = nn.Conv2d(inputs, outputs, 1, stride) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        start = F.leaky_relu(self.bn1(x), 0.1) if self.bn1 else x
        residual = self.conv2(self.drop(F.leaky_relu(self.bn2(self.conv1(start)), 0.1)))
        return residual + (self.convShortcut(start) if self.convShortcut else x)


class _WideStage(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, drop_rate: float) -> None:
        super().__init__()
        shapes = [(inputs, outputs, stride)] + [(outputs, outputs, 1)] * 3
        self.layer = nn.Sequential(*(_WideBlock(*shape, drop_rate) for shape in shapes))

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)


class WideResNet28(_Pooled):
    """Zagoruyko and Komodakis (2016), with solo-learn's tensor names and leaky activations."""

    def __init__(
        self, widen: int, first_stride: int = 1, drop_rate: float = 0.0, in_chans: int = 3
    ) -> None:
        super().__init__()
        self.num_features = 64 * widen
        self.conv1 = nn.Conv2d(in_chans, 16, 3, padding=1)
        self.block1 = _WideStage(16, 16 * widen, first_stride, drop_rate)
        self.block2 = _WideStage(16 * widen, 32 * widen, 2, drop_rate)
        self.block3 = _WideStage(32 * widen, 64 * widen, 2, drop_rate)
        self.bn1 = _wide_norm(self.num_features)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out")

    def forward_features(self, images: Tensor) -> Tensor:
        x = self.block3(self.block2(self.block1(self.conv1(images))))
        return F.leaky_relu(self.bn1(x), 0.1)
