"""The paths of a folder or an archive, grouped by the folders that they lie in."""

import posixpath
import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from solo.data.infer.words import ROLE_WORDS
from solo.data.sources.splits import role
from solo.data.sources.text import Coded, Names, composed, words

Folder = tuple[str, ...]
_JOINT = re.compile(rf"(?<![a-z])(train|val|test)(?=(?:{'|'.join(sorted(ROLE_WORDS))})(?![a-z]))")


class Listing:
    """File i lies in `folders[codes[i]]`."""

    def __init__(self, paths: Names) -> None:
        self.paths = paths
        self.codes, names = Coded.of(path.rpartition("/")[0] for path in paths)
        self.folders = [tuple(name for name in folder.split("/") if name) for folder in names]
        self.top = shared_depth(self.folders)

    def __len__(self) -> int:
        return len(self.paths)

    @cached_property
    def inner_folders(self) -> list[Folder]:
        """Without the folders that hold everything, whose names tell no file from another."""
        return [folder[self.top :] for folder in self.folders]

    def file_name(self, position: int) -> str:
        return self.paths[position].rpartition("/")[2]

    def stem(self, position: int) -> str:
        return stem_of(self.paths[position])

    def in_folders(self, chosen: Sequence[bool]) -> np.ndarray:
        """The positions of the files in the `chosen` ones of `folders`."""
        return np.flatnonzero(np.array(chosen, bool)[self.codes])


def stem_of(path: str) -> str:
    name = composed(path.rpartition("/")[2])
    stem, _, extension = name.rpartition(".")
    return stem if stem and not extension.isdecimal() else name


def shared_depth(folders: Sequence[Sequence[str]]) -> int:
    """How many folders hold everything, such as the one that was zipped."""
    return len(posixpath.commonprefix([tuple(folder) for folder in folders])) if folders else 0


def parted(name: str) -> str:
    """`trainannot` is two words."""
    return _JOINT.sub(r"\1 ", name)


def has_word(name: str, wanted: set[str]) -> bool:
    return not wanted.isdisjoint(words(parted(name)))


def without_roles(folder: Folder) -> Folder:
    """`train/images`, `masks/train` and `train_masks` are all `train`."""
    names = [role(parted(name)) if has_word(name, ROLE_WORDS) else name for name in folder]
    return tuple(name for name in names if name)


def spread(positions: np.ndarray, count: int) -> list[int]:
    """Up to `count` of `positions`, evenly spaced."""
    picks = np.linspace(0, len(positions) - 1, min(count, len(positions))).round().astype(int)
    return list(positions[picks].tolist())
