"""What a user's `imports` file would hold: a backbone of their own."""

from timm.layers import BatchNormAct2d
from timm.models import register_model
from torch import nn


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False)
        self.norm = BatchNormAct2d(outputs)

    def forward(self, x):
        return self.norm(self.conv(x))


@register_model
def tiny_cnn(pretrained=False, in_chans=3, **kwargs):
    """Both kinds of BatchNorm, in a network that costs little in float64."""
    stem = nn.Conv2d(in_chans, 5, 3, bias=False), nn.BatchNorm2d(5), nn.ReLU()
    return nn.Sequential(*stem, Block(5, 7), Block(7, 12), nn.AdaptiveAvgPool2d(1), nn.Flatten())
