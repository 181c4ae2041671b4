"""Measuring a fixed sample of the images, for the keys that are `auto`."""

from collections import Counter

import numpy as np

from solo import progress, rng
from solo.config.auto import Facts
from solo.data.decode.decoder import Decoder, UnreadableImage
from solo.data.skipping import Skipped, too_many
from solo.data.sources.base import Source

_IMAGES_MEASURED = 256
_SIDE_MEASURED = 64  # about this many rows and columns of each image


def full_scale(pixels: np.ndarray) -> int:
    """The value that stands for 1. Floats are taken as they are."""
    return 1 if pixels.dtype.kind == "f" else int(np.iinfo(pixels.dtype).max)


def measure_images(source: Source, decoder: Decoder) -> Facts:
    """The median shorter side, and each channel's mean and standard deviation."""
    sides = []
    moments = []
    skipped = Skipped()
    # Stored runs hold statistics of the images that this key picks.
    indexes = rng.permutation(rng.key("survey"), len(source))[:_IMAGES_MEASURED]
    with progress.activity("Measuring the images' size, mean and standard deviation") as work:
        for done, index in enumerate(indexes):
            work.detail = f"{done} of {len(indexes)}"
            try:
                picture = source.open(index, decoder)
                side = min(picture.height, picture.width)
                pixels, reduction = picture.decode(side / _SIDE_MEASURED)
            except UnreadableImage as error:
                skipped[error.name] = error.reason
                continue
            sides.append(side if reduction > 1 else min(pixels.shape[:2]))
            moments.append(_mean_and_std(pixels))
    if not moments:
        raise too_many(skipped, f"None of the {len(skipped)} images that were tried can be read.")
    [(channels, _)] = Counter(m.shape[1] for m in moments).most_common(1)
    means, stds = np.stack([m for m in moments if m.shape[1] == channels], axis=1)
    std = np.sqrt(np.square(stds).mean(0) + means.var(0))
    std = np.where(std > 1e-9, std, 1)
    # Three significant digits, so that another machine's decoder finds the same values.
    places = [2 - int(np.floor(np.log10(value))) for value in std]
    return Facts(int(np.median(sides)), _rounded(means.mean(0), places), _rounded(std, places), 0)


def _mean_and_std(pixels: np.ndarray) -> np.ndarray:
    """(2, C), on a scale of 0 to 1."""
    down, across = (max(1, length // _SIDE_MEASURED) for length in pixels.shape[:2])
    values = pixels[::down, ::across].reshape(-1, pixels.shape[2]).astype(np.float64)
    return np.stack([values.mean(0), values.std(0)]) / full_scale(pixels)


def _rounded(values: np.ndarray, places: list[int]) -> list[float]:
    return [round(float(value), digits) for value, digits in zip(values, places, strict=True)]


survey = measure_images  # for dataset.py, until it takes the new name
