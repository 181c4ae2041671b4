"""A look at a fixed sample of the images, for the keys that are `auto`."""

from collections import Counter

import numpy as np

from solo import rng
from solo.config.auto import Facts
from solo.data.decode.decoder import Decoder, UnreadableImage
from solo.data.skipping import Skipped, too_many
from solo.data.sources.base import Source

_SURVEYED = 256


def full_scale(pixels: np.ndarray) -> int:
    """The value that stands for 1. Floats are taken as they are."""
    return 1 if pixels.dtype.kind == "f" else int(np.iinfo(pixels.dtype).max)


def survey(source: Source, decoder: Decoder) -> Facts:
    sides, moments, skipped = [], [], Skipped()
    for index in rng.permutation(rng.key("survey"), len(source))[:_SURVEYED]:
        try:
            picture = source.open(index, decoder)
            pixels, reduction = picture.decode(min(picture.height, picture.width) / 64)
        except UnreadableImage as error:
            skipped[error.name] = error.reason
            continue
        sides.append(min(picture[:2] if reduction > 1 else pixels.shape[:2]))
        strides = [max(1, length // 64) for length in pixels.shape[:2]]
        values = (
            pixels[:: strides[0], :: strides[1]].reshape(-1, pixels.shape[2]).astype(np.float64)
        )
        moments.append(np.stack([values.mean(0), values.std(0)]) / full_scale(pixels))
    if not moments:
        raise too_many(skipped, f"None of the {len(skipped)} images that were tried can be read.")
    [(channels, _)] = Counter(m.shape[1] for m in moments).most_common(1)
    means, stds = np.stack([m for m in moments if m.shape[1] == channels], axis=1)
    std = np.sqrt(np.square(stds).mean(0) + means.var(0))
    # To three digits, so that another machine's decoder finds the same experiment.
    std = np.where(std > 1e-9, std, 1)
    places = [2 - int(np.floor(np.log10(value))) for value in std]
    mean, std_ = (
        [round(float(v), p) for v, p in zip(vs, places, strict=True)] for vs in (means.mean(0), std)
    )
    return Facts(int(np.median(sides)), mean, std_, 0)
