"""Telling which samples are the same image, or belong to one group."""

import os

import numpy as np

from solo.data.decode.decoder import UnreadableImage
from solo.data.sources.base import NO_GROUP, Source
from solo.data.sources.text import composed, id_of
from solo.errors import log

# Up to here, images are compared by their bytes. Larger collections are compared by their paths.
_MOST_COMPARED_IMAGES = 20_000
_MOST_COMPARED_BYTES = 1 << 28


def name_ids(source: Source) -> np.ndarray:
    """(N,) numbers that are equal for equal paths."""
    names = (composed(os.path.normpath(source.name(index))) for index in range(len(source)))
    return np.fromiter((id_of(os.fsencode(name)) for name in names), np.int64, len(source))


def _content(source: Source, index: int) -> bytes:
    try:
        image = source.stored(index)
    except UnreadableImage:
        image = b""
    content = image if isinstance(image, bytes) else image.pixels.tobytes()
    return content or os.fsencode(source.name(index))


def image_ids(*sources: Source) -> list[np.ndarray]:
    """For each source, (N,) numbers that are equal for one image, in whichever of them it is."""
    few = sum(map(len, sources)) <= _MOST_COMPARED_IMAGES
    if few and sum(len(s) * len(_content(s, 0)) for s in sources if len(s)) <= _MOST_COMPARED_BYTES:
        contents = ((_content(s, index) for index in range(len(s))) for s in sources)
        return [np.fromiter(map(id_of, each), np.int64) for each in contents]
    # Two Datasets of one class give their different images the same names.
    offsets = [0 if os.path.isabs(s.name(0)) else number for number, s in enumerate(sources)]
    return [name_ids(source) ^ offset for source, offset in zip(sources, offsets, strict=True)]


def units(source: Source) -> np.ndarray:
    """For each sample, the first sample with which it must stay in any split.

    Those are copies of one image and members of one group, and what is linked through them.
    """
    [images] = image_ids(source)
    links = [np.unique(images, return_inverse=True)[1], source.group_numbers()]
    firsts = np.arange(len(source))
    while True:
        before = firsts
        for link in links:
            lowest = np.full(len(source), len(source))
            np.minimum.at(lowest, link, firsts)
            firsts = lowest[link]
        firsts = firsts[firsts]
        if np.array_equal(firsts, before):
            return firsts


def warn_of_overlap(train: Source, val: Source, train_key: str, val_key: str) -> None:
    """Scores on images or groups that were trained on are too high."""
    train_ids, val_ids = image_ids(train, val)
    shared = np.isin(val_ids, train_ids)
    if shared.any():
        log.warning(
            f"{shared.sum()} of the {len(val)} validation images in {val_key} are also training "
            f"images in {train_key}, such as {val.name(int(shared.argmax()))}. Validation scores "
            "will be too high: remove them from one side."
        )
    elif train.groups is not None and val.groups is not None:
        shared = np.isin(val.groups, train.groups) & (val.groups != NO_GROUP)
        if shared.any():
            log.warning(
                f"{shared.sum()} of the {len(val)} validation images in {val_key} belong to a "
                f"group that is in {train_key} too, such as {val.name(int(shared.argmax()))}. "
                "Validation scores will be too high: keep each group on one side."
            )
