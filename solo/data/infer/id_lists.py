"""Splits that lists of ids make, as VOC's `ImageSets/Segmentation/train.txt` does."""

import posixpath
import re
from collections import defaultdict
from typing import Any

import numpy as np

from solo.data.infer.description import Part, some
from solo.data.infer.listing import has_word, stem_of
from solo.data.infer.words import MASK_WORDS
from solo.data.sources.base import Source
from solo.data.sources.folders import is_image
from solo.data.sources.splits import TEST, TRAIN, VAL, role, split_word
from solo.data.sources.targets import Masks
from solo.data.sources.text import Coded, composed

_SPLITS = ["other", TRAIN, TEST, VAL]  # an id in two lists goes to the later one
_FILLER = re.compile(r"[ ._-](list|ids?|names|files|images|set|split)$")
_DEEPEST_ID = 3  # as `apple_pie/1005649` is two deep


def is_split_list(path: str) -> bool:
    """`train.txt` and `val_ids.txt` are, but neither `train_2.txt` nor VOC's `cat_train.txt`."""
    if not path.lower().endswith(".txt"):
        return False
    stem = _FILLER.sub("", stem_of(path).lower())
    return stem == split_word(stem) and role(stem) in (TRAIN, VAL, TEST)


def split_by_lists(images: Source, lists: Source, for_boxes: bool = False) -> None:
    """Give `images` the splits that the `lists` name, unless it has its own.

    They are from the folder of lists that is about the masks, unless they are `for_boxes`, or else
    the one that names most images. Folders that name only other images add to it, as VOC2007's do
    to VOC2012's.
    """
    folders: dict[str, dict[str, int]] = defaultdict(dict)
    for position in range(len(lists)):
        path = lists.name(position)
        # `train.txt` sorts before `trainval.txt`, which repeats it.
        folders[posixpath.dirname(path)].setdefault(role(stem_of(path)), position)
    usable = {
        folder: found
        for folder, found in folders.items()
        if TRAIN in found and found.keys() - {TRAIN}
    }
    if images.splits or not usable or not (index := _index(images)):
        return
    has_masks = isinstance(images.targets, Masks) and not for_boxes
    readings = []
    for folder, found in usable.items():
        splits, note = _splits({name: lists.stored(row) for name, row in found.items()}, index)
        if splits:
            is_about_masks = has_masks and has_word(posixpath.basename(folder), MASK_WORDS)
            readings.append((is_about_masks, np.count_nonzero(splits.codes), folder, splits, note))
    if not readings:
        return
    readings.sort(key=lambda reading: reading[:2], reverse=True)
    whole = Coded(np.zeros(len(images), np.int32), _SPLITS)
    notes = {}
    for _, _, folder, splits, note in readings:
        if not whole.codes[splits.codes > 0].any():
            whole.codes[splits.codes > 0] = splits.codes[splits.codes > 0]
            notes[folder] = note
    part = Part("files", f"the lists in {some(notes)}" if any(notes) else "the lists")
    images.splits = whole
    images.describe(" ".join(filter(None, notes.values())), splits=part)


def _id(path: str, depth: int) -> str:
    *folders, name = composed(path).replace("\\", "/").split("/")[-depth:]
    return "/".join([*folders, stem_of(name) if is_image(name) else name])


def _index(images: Source) -> dict[str, int]:
    """The images by the shortest ends of their paths that tell them apart; empty if none do."""
    for depth in range(1, _DEEPEST_ID + 1):
        positions = {_id(images.name(row), depth): row for row in range(len(images))}
        if len(positions) == len(images):
            return positions
    return {}


def _splits(contents: dict[str, Any], index: dict[str, int]) -> tuple[Coded | None, str]:
    """None unless there are training images and others. With a note on those in two lists."""
    depth = max(name.count("/") for name in index) + 1
    codes = np.zeros(len(index), np.int32)
    moved: dict[tuple[str, str], list[str]] = defaultdict(list)
    for code, name in enumerate(_SPLITS):
        for line in contents.get(name, b"").decode("utf-8-sig", "replace").splitlines():
            for cell in (line.strip(), *line.split()[:1]):
                if (position := index.get(_id(cell, depth))) is not None:
                    if codes[position] not in (0, code):
                        moved[_SPLITS[codes[position]], name].append(_id(cell, depth))
                    codes[position] = code
                    break
    note = " ".join(
        f"In both the {first} and the {last} list, and read as {last}: {some(ids)}."
        for (first, last), ids in moved.items()
    )
    return Coded(codes, _SPLITS) if (codes == 1).any() and (codes > 1).any() else None, note
