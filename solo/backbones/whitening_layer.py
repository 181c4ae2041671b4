"""A first convolution whose fixed filters decorrelate the pixels of a patch.

Jordan (2024) takes the eigenvectors of the training patches' covariance. For natural images those
are close to the basis of the discrete cosine transform (DCT), which needs no pass over the data and
is the same on every rank. The BatchNorm that follows gives each output unit variance.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from solo.nn.batchnorm import batch_norms

# The correlations of neighbouring values in a photograph. They only decide the filters' order.
_BETWEEN_CHANNELS = 0.95
_BETWEEN_PIXELS = 0.9
_FEWEST_FILTERS = 16  # fewer would leave out a colour or a direction for good
# On grey images a pure colour filter gives zero, and BatchNorm would amplify its rounding errors.
_RANDOM_SHARE = 0.03


@torch.no_grad()
def whiten_first_layer(net: nn.Module, channels: int) -> None:
    """Set and freeze the first convolution of a fresh network, if it is of a kind that gains."""
    conv = next((layer for layer in net.modules() if isinstance(layer, nn.Conv2d)), None)
    if conv is None or not batch_norms(net) or not _suits(conv, channels):
        return
    basis = dct_filters(channels, *conv.kernel_size)
    # Each filter comes with its negative, so that a ReLU loses nothing.
    filters = torch.stack([basis, -basis], dim=1).flatten(0, 1)[: conv.out_channels]
    usual_norm = conv.weight.flatten(1).norm(dim=1).mean()
    conv.weight[: len(filters)].mul_(_RANDOM_SHARE).add_(usual_norm * filters.to(conv.weight))
    conv.weight.requires_grad_(False)


def _suits(conv: nn.Conv2d, channels: int) -> bool:
    sees_grey_or_colour = conv.weight.shape[1] == channels and channels in (1, 3)
    is_patch_embedding = min(conv.kernel_size) <= max(conv.stride)
    return sees_grey_or_colour and not is_patch_embedding and conv.out_channels >= _FEWEST_FILTERS


def dct_filters(channels: int, height: int, width: int) -> Tensor:
    """The orthonormal (C·H·W, C, H, W) basis, in falling order of its variance on photographs."""
    colours, colour_variances = _dct(channels, _BETWEEN_CHANNELS)
    rows, row_variances = _dct(height, _BETWEEN_PIXELS)
    columns, column_variances = _dct(width, _BETWEEN_PIXELS)
    basis = torch.kron(colours, torch.kron(rows, columns))
    variances = torch.kron(colour_variances, torch.kron(row_variances, column_variances))
    # A filter and its transpose tie, and the last bits must not decide between them.
    order = variances.float().argsort(descending=True, stable=True)
    return basis[order].unflatten(1, (channels, height, width))


def _dct(size: int, correlation: float) -> tuple[Tensor, Tensor]:
    """The DCT's rows, and their variances on values whose correlation falls with distance."""
    places = torch.arange(size, dtype=torch.float64)
    basis = F.normalize(torch.cos(math.pi * places[:, None] * (places + 0.5) / size), dim=1)
    covariance = correlation ** (places[:, None] - places).abs()
    return basis, (basis @ covariance * basis).sum(1)
