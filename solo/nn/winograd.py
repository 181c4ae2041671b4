"""3×3 convolutions by Winograd's F(4×4, 3×3) (Lavin and Gray, 2016), for training on a CPU.

Each 4×4 tile of the output takes 36 products for a pair of channels, where torch's direct
convolution takes 144. cuDNN does the same on a GPU. Results differ by rounding.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_input, conv2d_weight

_TILE = 4
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # and infinity; the usual ±1 and ±2 round twice as much
_SIDE = len(_POINTS) + 1
# Below these, the transforms cost what the products save.
_LEAST_CHANNELS = 128
_LEAST_CHANNELS_FOR_EACH_ROW = 4
_LEAST_TILES = 32
_LEAST_FILL = 0.75  # the share of the tiles that the map covers


def _evaluation(terms: int) -> Tensor:
    """(_SIDE, terms): from a polynomial's coefficients to its values at the points."""
    finite = [[point**power for power in range(terms)] for point in _POINTS]
    return torch.tensor([*finite, [0] * (terms - 1) + [1]], dtype=torch.float64, device="cpu")


@functools.cache
def _along(length: int, of_input: bool, dtype: torch.dtype) -> Tensor:
    """(_SIDE · tiles, length): cuts one axis of a map into tiles, and transforms each.

    The input's tiles overlap, and reach into the padding, whose columns are left out.
    """
    block = _evaluation(_SIDE).inverse().T if of_input else _evaluation(_TILE)
    tiles = math.ceil(length / _TILE)
    matrix = block.new_zeros((_SIDE, tiles, tiles * _TILE + 2))
    for tile in range(tiles):
        matrix[:, tile, tile * _TILE : tile * _TILE + block.shape[1]] = block
    return matrix.flatten(0, 1).narrow(1, int(of_input), length).to(dtype).contiguous()


@functools.cache
def _of_filters(dtype: torch.dtype) -> Tensor:
    """(_SIDE², 9)"""
    return torch.kron(_evaluation(3), _evaluation(3)).to(dtype)


def _transformed_filters(weight: Tensor) -> Tensor:
    """(K, C, 3, 3) -> (_SIDE², K, C)"""
    taps = weight.permute(2, 3, 0, 1).reshape(9, -1)
    return (_of_filters(weight.dtype) @ taps).unflatten(1, weight.shape[:2])


def _to_tiles(maps: Tensor, of_input: bool) -> Tensor:
    """(B, C, H, W) -> (_SIDE², tiles of all images, C)"""
    batch, channels, height, width = maps.shape
    down, across = _along(height, of_input, maps.dtype), _along(width, of_input, maps.dtype)
    x = maps.permute(2, 3, 0, 1).reshape(height, -1)
    x = (down @ x).view(-1, width, batch * channels)
    x = torch.bmm(across.expand(len(x), -1, -1), x)
    x = x.view(_SIDE, len(down) // _SIDE, _SIDE, -1).transpose(1, 2)
    return x.reshape(_SIDE**2, -1, channels)


def _from_tiles(tiles: Tensor, size: torch.Size, of_input: bool) -> Tensor:
    """The transpose of `_to_tiles`, as a linear map. The result is channels-last."""
    height, width = size
    down, across = _along(height, of_input, tiles.dtype), _along(width, of_input, tiles.dtype)
    x = tiles.view(_SIDE, _SIDE, len(down) // _SIDE, -1).transpose(1, 2)
    x = x.reshape(len(down), len(across), -1)
    x = down.T @ torch.bmm(across.T.expand(len(x), -1, -1), x).flatten(1)
    maps = x.view(height, width, -1, tiles.shape[2]).permute(2, 3, 0, 1)
    return maps.clone(memory_format=torch.channels_last)


@torch.library.custom_op("solo::winograd", mutates_args=())
def convolve(images: Tensor, weight: Tensor) -> Tensor:
    """`conv2d(images, weight, padding=1)` for a 3×3 `weight`. The compiler calls it as it is."""
    products = _to_tiles(images, of_input=True) @ _transformed_filters(weight).mT
    return _from_tiles(products, images.shape[2:], of_input=False)


@torch.library.custom_op("solo::winograd_backward", mutates_args=())
def _gradients(grad: Tensor, images: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The transforms are made again, since they are larger than what they are made from."""
    grad = _to_tiles(grad, of_input=False)
    of_images = _from_tiles(grad @ _transformed_filters(weight), images.shape[2:], of_input=True)
    of_filters = grad.mT @ _to_tiles(images, of_input=True)
    return of_images, (of_filters.flatten(1).T @ _of_filters(weight.dtype)).view(weight.shape)


def _empty_maps(like: Tensor, channels: int) -> Tensor:
    shape = (like.shape[0], channels, *like.shape[2:])
    return torch.empty(
        shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last
    )


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    images, weight = ctx.saved_tensors
    if torch.is_grad_enabled():  # for a second derivative, which torch's operators have
        return (
            conv2d_input(images.shape, weight, grad, padding=1),
            conv2d_weight(images, weight.shape, grad, padding=1),
        )
    return _gradients(grad, images, weight)


convolve.register_fake(lambda images, weight: _empty_maps(images, weight.shape[0]))
convolve.register_autograd(_backward, setup_context=_save)
_gradients.register_fake(
    lambda _, images, weight: (_empty_maps(images, images.shape[1]), weight.new_empty(weight.shape))
)


class WinogradConv2d(nn.Conv2d):
    """It takes the direct way where that is as fast, and in eval mode."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not (self.training and self._gains(input)):
            return super()._conv_forward(input, weight, bias)
        output = convolve(input, weight)
        return output if bias is None else output + bias[:, None, None]

    def _gains(self, images: Tensor) -> bool:
        is_float32 = images.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if not (is_float32 and images.is_cpu and images.dim() == 4):
            return False
        batch, _, height, width = images.shape
        tiles = math.ceil(height / _TILE) * math.ceil(width / _TILE)
        return (
            _channels(self) >= _LEAST_CHANNELS_FOR_EACH_ROW * max(height, width)
            and batch * tiles >= _LEAST_TILES
            and height * width >= _LEAST_FILL * tiles * _TILE**2
        )


def _channels(layer: nn.Conv2d) -> int:
    return min(layer.in_channels, layer.out_channels)


def _suits(layer: nn.Module) -> bool:
    if type(layer) is not nn.Conv2d:
        return False
    geometry = layer.kernel_size, layer.stride, layer.padding, layer.dilation
    return (
        geometry == ((3, 3), (1, 1), (1, 1), (1, 1))
        and (layer.groups, layer.padding_mode) == (1, "zeros")
        and _channels(layer) >= _LEAST_CHANNELS
    )


@contextlib.contextmanager
def winograd_convolutions(net: nn.Module) -> Iterator[None]:
    """In this block, the layers of `net` that can gain are `WinogradConv2d`."""
    layers = [layer for layer in net.modules() if _suits(layer)]
    for layer in layers:
        layer.__class__ = WinogradConv2d
    try:
        yield
    finally:
        for layer in layers:
            if layer.__class__ is WinogradConv2d:  # a parametrization would have changed it again
                cast(Any, layer).__class__ = nn.Conv2d
