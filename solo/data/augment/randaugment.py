"""timm's RandAugment, with keyed draws."""

import functools
from collections.abc import Callable

import numpy as np
from PIL import Image
from timm.data import rand_augment_transform

from solo import rng
from solo.errors import ConfigError


@functools.cache
def _transform(policy: str, size: int) -> Callable[[Image.Image], Image.Image]:
    options = {"translate_const": int(0.45 * size), "interpolation": Image.Resampling.BICUBIC}
    try:
        return rand_augment_transform(policy, options)
    except (AssertionError, ValueError) as error:
        raise ConfigError(f"rand_augment: {policy!r} is not like rand-m9-mstd0.5-inc1.") from error


def rand_augment(views: np.ndarray, policy: str, keys: np.ndarray) -> None:
    """Change (B, H, W, 3) 8-bit views in place, each by its own key."""
    if views.dtype != np.uint8 or views.shape[3] != 3:
        raise ConfigError("rand_augment and auto_augment work on 8-bit colour images only.")
    transform = _transform(policy, min(views.shape[1:3]))
    for view, key in zip(views, keys.tolist(), strict=True):
        with rng.seeded_libraries(key):
            view[:] = transform(Image.fromarray(view))
