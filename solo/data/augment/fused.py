"""The arithmetic of `device.py`, arranged so that torch.compile makes few passes over the pixels.

1. The mean grey that contrast needs is taken from the 8-bit input, by computing the operations
   before contrast and storing nothing.
2. With that mean known, all of colour is a function of one pixel. Each channel is a tensor of its
   own, so that no step broadcasts across channels and the compiler stores nothing in between.
3. The blur is a sum of shifted copies for each axis, and the second sum also solarises and
   normalises.

Without the compiler this is slower than `device.py`. `scripts/benchmarks/augmentation_counts.py`
counts the kernels that it becomes.
"""

from typing import Any

import torch
import torch._inductor
from torch import Tensor

from solo.data.augment import device, draws
from solo.data.augment.device import BLENDS_BEFORE_HUE, Blends, Operations, column

_COMPILER_OPTIONS = {
    "max_fusion_size": 512,  # all of colour fits in one kernel
    # The colour kernel writes its channels straight into one image.
    "max_pointwise_cat_inputs": 0,
    "max_complex_pointwise_cat_inputs": 0,
    "shape_padding": False,  # it is chosen by timing, and a resumed run must get the same kernels
}

Planes = list[Tensor]  # one (B, H, W, 1) tensor for each channel


def compiler_options() -> dict[str, Any]:
    """Those of Inductor's options that this torch knows: it refuses any other."""
    known = torch._inductor.list_options()
    return {name: value for name, value in _COMPILER_OPTIONS.items() if name in known}


def finish(
    crops: Tensor, rows: Tensor, operations: Operations, scale: Tensor, shift: Tensor
) -> Tensor:
    """(B, H, W, C) crops from 0 to 255 -> `augmented * scale + shift`. It does not equalise."""
    images = crops.to(rows.dtype)
    if operations.jitter or operations.grey:
        images = torch.cat(_colour(list(images.split(1, dim=3)), rows, operations), dim=3)
    if operations.blur_radius:
        weights = device.blur_weights(rows, operations.blur_radius)
        images = _stored(_blur_along(images, weights, dim=2))
        images = _blur_along(images, weights, dim=1)
    if operations.solarise:
        images = device.solarise(images, rows)
    return images * scale + shift


def _colour(planes: Planes, rows: Tensor, operations: Operations) -> Planes:
    if operations.jitter:
        shares = device.blends(rows)
        hue = column(rows, draws.HUE)
        means = _means_at_contrast(planes, rows, shares)
        planes = _jitter(planes, rows, shares, hue, means)
    if operations.grey:
        chosen = column(rows, draws.GRAY) > 0
        planes = [torch.where(chosen, g, p) for p, g in zip(planes, _greys(planes), strict=True)]
    return planes


def _greys(planes: Planes) -> Planes:
    return [device.luma(*planes)] * 3 if len(planes) == 3 else planes


def _means_at_contrast(planes: Planes, rows: Tensor, shares: Blends) -> list[Tensor]:
    """Each channel's mean grey, after the operations that the sample applies before contrast."""
    slots = torch.arange(2 * BLENDS_BEFORE_HUE, device=rows.device)
    contrast_slot = (shares.mean != 0).int().argmax(1, keepdim=True)
    earlier = slots < contrast_slot
    early_shares = Blends(
        image=torch.where(earlier, shares.image, 1), grey=shares.grey * earlier, mean=shares.mean
    )
    early_hue = column(rows, draws.HUE) * column(contrast_slot >= BLENDS_BEFORE_HUE, 0)
    planes = _jitter(planes, rows, early_shares, early_hue, means=None)

    def mean(plane: Tensor) -> Tensor:
        # The compiler chooses the order of a sum by timing it. In float64 the order does not show.
        return plane.double().mean((1, 2), keepdim=True).to(plane.dtype)

    if len(planes) == 3:
        return [mean(device.luma(*planes))] * 3
    return [mean(plane) for plane in planes]


def _jitter(
    planes: Planes, rows: Tensor, shares: Blends, hue: Tensor, means: list[Tensor] | None
) -> Planes:
    slack = column(rows, draws.SLACK)
    for slot in range(2 * BLENDS_BEFORE_HUE):
        if slot == BLENDS_BEFORE_HUE and len(planes) == 3:
            planes = _shift_hue(planes, hue)
        blended = []
        for channel, (plane, grey) in enumerate(zip(planes, _greys(planes), strict=True)):
            value = column(shares.image, slot) * plane
            if means is not None:
                # First, or the compiler would compute the rest beside the mean and store it.
                value = value + column(shares.mean, slot) * means[channel]
            value = value + column(shares.grey, slot) * grey
            blended.append(value.clamp(-slack, 255 + slack))
        planes = blended
    return planes


def _shift_hue(planes: Planes, shift: Tensor) -> Planes:
    red, green, blue = planes
    value = red.maximum(green).maximum(blue)
    chroma = value - red.minimum(green).minimum(blue)
    hue = device.hue_of(red, green, blue, value, chroma) + 6 * shift
    shifted = []
    for offset in (5, 3, 1):
        sextant = hue + offset
        sextant = sextant - 6 * (sextant / 6).floor()
        shifted.append(value - chroma * sextant.minimum(4 - sextant).clamp(0, 1))
    return shifted


def _stored(images: Tensor) -> Tensor:
    """The same values. The compiler must store them, and cannot compute them anew for each tap."""
    images = images.contiguous()
    return images.as_strided(images.shape, images.stride())


def _blur_along(images: Tensor, weights: Tensor, dim: int) -> Tensor:
    size = images.shape[dim]
    radius = weights.shape[1] // 2
    positions = torch.arange(size, device=images.device)
    total = torch.zeros_like(images)
    for tap in range(weights.shape[1]):
        reflected = size - 1 - (size - 1 - (positions + tap - radius).abs()).abs()
        total = total + column(weights, tap) * images.index_select(dim, reflected)
    return total
