"""The one sampler of augmentation parameters. Its distributions are torchvision's.

A view's parameters are a row of numbers that depends on (seed, epoch, sample, view) and on the
image's size alone. Both executors read these rows.
"""

import math
from typing import Never

import numpy as np

from solo import rng
from solo.config.blocks.views import ResizedCrop, Shape
from solo.config.schema import ResolvedView

# The columns of a row. A jitter factor of 1, a hue shift of 0 and a sigma of 0 do nothing.
TOP, LEFT, HEIGHT, WIDTH = range(4)  # the crop
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4, 8)
ORDER = 8  # four columns: the four columns above, in the order in which they apply
GRAY, SIGMA, SOLARIZE, EQUALIZE = range(12, 16)
FLIP, FLIP_DOWN, TRANSPOSE = range(16, 19)  # applied in this order, any flip or quarter turn
SLACK = 19  # how far values may stray outside 0 to 255
IMAGE_HEIGHT, IMAGE_WIDTH = range(20, 22)  # of the image that the crop is from
IMAGE_NUMBER = 22  # which of the sample's images that is
COLUMNS = 23

LUMA = (0.2989, 0.587, 0.114)  # the grey of a colour

_TRIES = 10
_RATIO = 4 / 3


def sample_keys(seed: int, epoch: int, indexes: np.ndarray) -> np.ndarray:
    return rng.split(rng.key(seed, "views", epoch), indexes)


def draw(view: ResolvedView, number: int, keys: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Rows for the `number`-th view of images with (B,) `keys` and (B, 2) heights and widths."""
    random = rng.uniform(rng.split(rng.key("view", number), keys), 40).astype(np.float64)
    crop, factors, order, chances, sigma, turns = np.split(random, [22, 26, 30, 36, 37], axis=1)
    aspect = aspect_of(view.crop_size)
    rows = plain_rows(sizes, aspect=aspect)
    if view.rrc.enabled:
        rows[:, :4] = _boxes(crop, sizes, view.rrc, aspect)

    jitter = view.color_jitter
    blur = view.gaussian_blur
    blocks = (jitter, view.grayscale, blur, view.solarization, view.equalization)
    chosen = chances < [block.prob for block in (*blocks, view.horizontal_flip)]
    strength = np.array([jitter.brightness, jitter.contrast, jitter.saturation])
    low = np.append(np.maximum(1 - strength, 0), -jitter.hue)
    high = np.append(1 + strength, jitter.hue)
    rows[chosen[:, 0], BRIGHTNESS:ORDER] = (low + factors * (high - low))[chosen[:, 0]]
    rows[:, ORDER:GRAY] = BRIGHTNESS + np.argsort(order, axis=1, kind="stable")
    rows[:, GRAY : FLIP + 1] = chosen[:, 1:]
    rows[:, SIGMA] *= blur.min_sigma + sigma[:, 0] * (blur.max_sigma - blur.min_sigma)
    rows[:, FLIP_DOWN] = turns[:, 0] < view.vertical_flip.prob
    quarters = np.where(turns[:, 1] < view.rotate90.prob, 1 + np.floor(3 * turns[:, 2]), 0)
    rows[:, FLIP] = np.logical_xor(rows[:, FLIP], (quarters == 1) | (quarters == 2))
    rows[:, FLIP_DOWN] = np.logical_xor(rows[:, FLIP_DOWN], quarters >= 2)
    rows[:, TRANSPOSE] = quarters % 2
    return rows


def lift_bounds(rows: np.ndarray) -> None:
    """Float images have no fixed range, so they are not clipped, solarised or equalised."""
    rows[:, SLACK] = 1e30
    rows[:, [SOLARIZE, EQUALIZE]] = 0


def aspect_of(size: int | Shape) -> float:
    """Width over height."""
    return size[1] / size[0] if isinstance(size, tuple) else 1.0


def plain_rows(sizes: np.ndarray, share: float = 1.0, aspect: float = 1.0) -> np.ndarray:
    """Rows that only cut the centre: `share` of the sides of the largest box of this `aspect`."""
    rows = np.zeros((len(sizes), COLUMNS))
    unit = np.array([1, aspect])
    extent = np.maximum(np.rint((sizes / unit).min(axis=1, keepdims=True) * unit * share), 1)
    rows[:, TOP:HEIGHT] = np.rint((sizes - extent) / 2)
    rows[:, HEIGHT:BRIGHTNESS] = extent
    rows[:, BRIGHTNESS:HUE] = 1
    rows[:, ORDER:GRAY] = np.arange(BRIGHTNESS, ORDER)
    rows[:, IMAGE_HEIGHT:IMAGE_NUMBER] = sizes
    return rows


def _boxes(
    random: np.ndarray, sizes: np.ndarray, crop: ResizedCrop[Never], aspect: float
) -> np.ndarray:
    """Inception's crop: the first of ten tries that fits, or else the largest one that does.

    A crop's aspect ratio is within 3/4 to 4/3 of the view's.
    """
    low, high = crop.crop_min_scale, crop.crop_max_scale
    height, width = sizes[:, :1], sizes[:, 1:]
    area = height * width * (low + random[:, :_TRIES] * (high - low))
    ratio = aspect * np.exp((2 * random[:, _TRIES : 2 * _TRIES] - 1) * math.log(_RATIO))
    heights = np.rint(np.sqrt(area / ratio))
    widths = np.rint(np.sqrt(area * ratio))
    fits = (heights > 0) & (heights <= height) & (widths > 0) & (widths <= width)
    first = np.arange(len(sizes)), fits.argmax(axis=1)
    found = fits.any(axis=1, keepdims=True)
    tried = np.stack([heights[first], widths[first]], axis=1)
    longest = np.rint(sizes[:, ::-1] * _RATIO * np.array([1 / aspect, aspect]))
    extent = np.where(found, tried, np.clip(longest, 1, sizes))
    room = sizes - extent
    anywhere = found | (crop.fallback == "random")
    corner = np.where(anywhere, np.floor(random[:, 2 * _TRIES :] * (room + 1)), room // 2)
    return np.concatenate([corner, extent], axis=1)
