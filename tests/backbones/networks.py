"""Networks as users write them."""

import torch
from torch import nn
from torchvision.ops import StochasticDepth


class Encoder(nn.Module):
    def __init__(self, output="vectors", width=6):
        super().__init__()
        self.output = output
        self.stem = nn.Sequential(
            nn.Conv2d(3, 4, 3, 2, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU()
        )
        self.mix = nn.Conv2d(4, 4, 1)
        self.drop = StochasticDepth(0.3, "row")
        self.last = nn.Conv2d(4, width, 3, 2, 1)
        self.unused = nn.Linear(width, 2)

    def forward(self, images):
        early = self.stem(images)
        late = self.last(early + self.drop(self.mix(early)))
        return {
            "vectors": late.mean((2, 3)),
            "map": late,
            "channels_last": late.permute(0, 2, 3, 1),
            "tokens": late.flatten(2).mT,
            "list": [early, late],
            "dict": {"p2": early, "p3": late},
            "text": "features",
            "integers": late.argmax(1),
            "one_row": late.mean((0, 2, 3))[None],
        }[self.output]


def encoder(output="vectors"):
    torch.manual_seed(0)
    return Encoder(output)
