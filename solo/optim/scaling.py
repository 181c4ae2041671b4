"""Multiplying many tensors, each by its own factor, in a few GPU kernels.

CUDA handles `_foreach_mul_` in one pass only if the two lists agree in shape and strides. Given
0-d factors it launches a kernel for each tensor. So each factor is first spread over its tensor's
shape, all of them in one buffer.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from solo.nn.transfer import to_device

_ROW = 512  # numbers; each tensor takes whole rows of the buffer, which keeps it aligned
_MOST_ROWS = 2**17  # in one buffer (256 MB in float32), unless a single tensor needs more

_Layout = tuple[torch.Size, tuple[int, ...]]  # shape and strides


class _Buffer(NamedTuple):
    members: slice  # of the list of tensors
    offsets: list[int]  # where each member starts
    owners: Tensor  # (rows, 1): the tensor that each row belongs to


def scale_each(tensors: Sequence[Tensor], factors: Tensor) -> None:
    """`tensors[i] *= factors[i]`, for (N,) `factors`."""
    if not factors.is_cuda:
        torch._foreach_mul_(list(tensors), factors.unbind())
        return
    layouts = tuple((tensor.shape, tensor.stride()) for tensor in tensors)
    for buffer in _buffers(layouts, factors.device):
        spread = factors[buffer.owners].expand(-1, _ROW).contiguous()
        places = zip(layouts[buffer.members], buffer.offsets, strict=True)
        shaped = [spread.as_strided(shape, strides, offset) for (shape, strides), offset in places]
        torch._foreach_mul_(list(tensors[buffer.members]), shaped)


@functools.lru_cache(maxsize=256)
def _buffers(layouts: tuple[_Layout, ...], device: torch.device) -> list[_Buffer]:
    buffers = []
    rows = [_rows(*layout) for layout in layouts]
    start = 0
    while start < len(rows):
        offsets: list[int] = []
        owners: list[int] = []
        for number in range(start, len(rows)):
            if offsets and len(owners) + rows[number] > _MOST_ROWS:
                break
            offsets.append(len(owners) * _ROW)
            owners += [number] * rows[number]
        members = slice(start, start + len(offsets))
        buffers.append(_Buffer(members, offsets, to_device(owners, device)[:, None]))
        start = members.stop
    return buffers


def _rows(shape: torch.Size, strides: tuple[int, ...]) -> int:
    last = sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    return math.ceil((last + 1) / _ROW)
