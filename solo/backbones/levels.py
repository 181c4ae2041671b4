"""Which of a backbone's maps feed a feature pyramid."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from solo.backbones.families import Adapter, adapter_for
from solo.backbones.families.base import probing
from solo.backbones.layers import LAST, earlier_block, grid_at, reading, tokens_at
from solo.config.blocks.views import Shape
from solo.errors import ConfigError
from solo.nn.pyramid import Level, grid_at_stride

_NEEDS_MAPS = "Masks and boxes need a backbone with feature maps or patch tokens"


def find_levels(net: nn.Module, channels: int, shape: Shape, strides: Sequence[int]) -> list[Level]:
    """For each stride, the last map that is nearest to it. The coarsest is the network's output.

    Where all maps have one size, as in a plain ViT, evenly spaced blocks stand for the strides.
    """
    try:
        last = level_at(net, channels, shape, LAST)
    except (ConfigError, NotImplementedError) as error:
        raise ConfigError(f"{_NEEDS_MAPS}. {error}") from error
    if math.prod(last.grid) == 1 and math.prod(shape) > (2 * strides[-1]) ** 2:
        raise ConfigError(
            f"{_NEEDS_MAPS}, but this {type(net).__name__} gives one vector for each image. Choose "
            "another."
        )
    cells = _cells_of_earlier_blocks(net, channels, shape) | {LAST: math.prod(last.grid)}
    layers = list(cells)

    def nearest(stride: int) -> int:
        wanted = math.prod(grid_at_stride(shape, stride))
        return min(layers[::-1], key=lambda layer: abs(math.log(cells[layer] / wanted)))

    if len(set(cells.values())) == 1:
        places = range(1, len(strides))
        finer = [layers[math.ceil(place * len(layers) / len(strides)) - 1] for place in places]
    else:
        finer = [*map(nearest, strides[:-1])]
    return [*(level_at(net, channels, shape, layer) for layer in finer), last]


def _cells_of_earlier_blocks(net: nn.Module, channels: int, shape: Shape) -> dict[int, int]:
    """By the block's number. There are none if they cannot be read, and the output then serves."""
    adapter = adapter_for(net)
    numbers = range(len(adapter.readable_blocks()) - 1)
    images = _blank(net, channels, shape)
    try:
        with probing(net), reading(adapter, numbers, images, stop=True) as found:
            adapter.features(images)
    except ConfigError:
        return {}
    return {number: found[number].patches.shape[1] for number in numbers}


def _blank(net: nn.Module, channels: int, shape: Shape) -> Tensor:
    return next(net.parameters(), torch.zeros(())).new_zeros(1, channels, *shape)


def level_at(net: nn.Module, channels: int, shape: Shape, layer: int) -> Level:
    adapter = adapter_for(net)
    images = _blank(net, channels, shape)
    with probing(net):
        width = tokens_at(adapter, images, layer).patches.shape[2]
    return Level(layer, width, grid_at(adapter, images, layer))


def patches_of(adapter: Adapter, images: Tensor, layers: Sequence[int]) -> list[Tensor]:
    """The (B, L, W) patch tokens of each of `layers`, from one forward pass."""
    numbers = [earlier_block(adapter, layer) for layer in layers]
    with reading(adapter, [number for number in numbers if number is not None], images) as found:
        last = adapter.tokens(images)
    return [(last if number is None else found[number]).patches for number in numbers]
