"""The executor on the device: batched tensor operations with parameters for each sample.

Images are (B, C, H, W) floats on a scale of 0 to 255. Shapes never depend on the parameters, so
nothing here waits for the device, and a sample's pixels never depend on its neighbours.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from solo.config.fields import known
from solo.config.schema import View
from solo.data.augment import draws


def crop(images: Tensor, rows: Tensor, size: int) -> Tensor:
    """Crop, resize and turn 8-bit images: one matrix product for each axis."""
    down = _bicubic(rows[:, draws.TOP], rows[:, draws.HEIGHT], images.shape[2], size)
    across = _bicubic(rows[:, draws.LEFT], rows[:, draws.WIDTH], images.shape[3], size)
    across = torch.where(rows[:, draws.FLIP, None, None] > 0, across.flip(1), across)
    down = torch.where(rows[:, draws.FLIP_DOWN, None, None] > 0, down.flip(1), down)
    views = (down[:, None] @ images @ across[:, None].mT).clamp_(0, 255)
    return torch.where(rows[:, draws.TRANSPOSE, None, None, None] > 0, views.mT, views)


def _bicubic(start: Tensor, extent: Tensor, length: int, size: int) -> Tensor:
    """(B, size, length) antialiased weights that read nothing outside the crop."""
    start, extent = start[:, None, None], extent[:, None, None]
    inputs = torch.arange(length, device=start.device, dtype=start.dtype) + 0.5
    outputs = torch.arange(size, device=start.device, dtype=start.dtype)[:, None] + 0.5
    scale = extent / size
    d = ((inputs - start - outputs * scale) / scale.clamp(min=1)).abs().clamp(max=2)
    weights = torch.where(d < 1, (1.5 * d - 2.5) * d * d + 1, ((-0.5 * d + 2.5) * d - 4) * d + 2)
    weights = weights * ((inputs > start) & (inputs < start + extent))
    return weights / weights.sum(2, keepdim=True)


def recolour(images: Tensor, rows: Tensor, view: View) -> Tensor:
    """All that follows the crop. `view` only says which operations can be skipped."""
    column = rows[:, :, None, None, None].unbind(1)
    if view.color_jitter.prob:
        images = _jitter(images, column)
    if view.grayscale.prob:
        images = torch.where(column[draws.GRAY] > 0, _luma(images), images)
    if view.gaussian_blur.prob:
        images = _blur(images, rows[:, draws.SIGMA], known(view.gaussian_blur.max_sigma))
    if view.solarization.prob:
        images = torch.where(column[draws.SOLARIZE] > 0, images.minimum(255 - images), images)
    if view.equalization.prob:
        images = torch.where(column[draws.EQUALIZE] > 0, _equalize(images), images)
    return images


def _luma(images: Tensor) -> Tensor:
    if images.shape[1] != 3:  # bands are no colours: each is its own grey
        return images
    red, green, blue = images.split(1, dim=1)
    return (red * draws.LUMA[0]).add_(green, alpha=draws.LUMA[1]).add_(blue, alpha=draws.LUMA[2])


def _jitter(images: Tensor, column: tuple[Tensor, ...]) -> Tensor:
    """Each sample has its own order. Three operations are blends, so the batch runs three blends,
    the hue and three more; a sample uses those that its order asks for, and factor 1 in the rest.
    """
    order = column[draws.ORDER : draws.GRAY]
    hue_done = torch.zeros_like(order[0], dtype=torch.bool)
    before, after = [], []
    for slot, operation in enumerate(order):
        if slot > 0:
            after.append(operation * hue_done)
        hue_done = hue_done | (operation == draws.HUE)
        if slot < 3:
            before.append(operation * ~hue_done)
    for operation in before:
        images = _blend(images, operation, column)
    if images.shape[1] == 3:
        images = _shift_hue(images, column[draws.HUE])
    for operation in after:
        images = _blend(images, operation, column)
    return images


def _blend(images: Tensor, operation: Tensor, column: tuple[Tensor, ...]) -> Tensor:
    bright, contrast, saturation = (
        (1 - column[kind]) * (operation == kind)
        for kind in (draws.BRIGHTNESS, draws.CONTRAST, draws.SATURATION)
    )
    luma = _luma(images)
    rest = torch.addcmul(contrast * luma.mean((2, 3), keepdim=True), saturation, luma)
    slack = column[draws.SLACK]
    return torch.addcmul(rest, 1 - bright - contrast - saturation, images).clamp_(
        -slack, 255 + slack
    )


def _shift_hue(images: Tensor, shift: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    lead = torch.where(green == value, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(red == value, green - blue, lead) / chroma.clamp(min=1e-6) + 6 * shift
    sextant = torch.cat([hue + 5, hue + 3, hue + 1], dim=1) % 6
    return value - chroma * sextant.minimum(4 - sextant).clamp_(0, 1)


def _blur(images: Tensor, sigma: Tensor, max_sigma: float) -> Tensor:
    batch, channels, size, _ = images.shape
    radius = min(int(3 * max_sigma + 0.5), size - 1)
    if radius == 0:
        return images
    offsets = torch.arange(-radius, radius + 1, device=images.device, dtype=images.dtype)
    sigma = sigma[:, None]
    weights = torch.exp(-0.5 * (offsets / sigma.clamp(min=1e-3)) ** 2)
    weights = weights * (offsets.abs() <= 3 * sigma + 0.5)
    weights = (weights / weights.sum(1, keepdim=True))[:, None].expand(-1, channels, -1)
    planes = F.pad(images, [radius] * 4, mode="reflect").flatten(0, 1)[None]
    for shape in ((-1, 1, 1, len(offsets)), (-1, 1, len(offsets), 1)):
        planes = F.conv2d(planes, weights.reshape(shape), groups=batch * channels)
    return planes.reshape(images.shape)


def _equalize(images: Tensor) -> Tensor:
    levels = (images + 0.5).clamp_(0, 255).long().flatten(2)
    counts = levels.new_zeros((*levels.shape[:2], 256))
    counts.scatter_add_(2, levels, torch.ones_like(levels))
    step = (levels.shape[2] - counts.gather(2, levels.amax(2, keepdim=True))) // 255
    table = ((counts.cumsum(2) - counts + step // 2) // step.clamp(min=1)).clamp(max=255)
    return torch.where(step[..., None] > 0, table.gather(2, levels).view_as(images), images)
