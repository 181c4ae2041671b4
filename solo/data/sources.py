"""A source is a length and, for each position, an image, a label and a name."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from solo import rng
from solo.batch import NO_LABEL
from solo.data.decode import Picture, from_array


class Source(ABC):
    labels: np.ndarray  # (N,) int32 positions in `classes`, or -1
    classes: list[str]

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def open(self, index: int) -> Picture: ...

    @abstractmethod
    def name(self, index: int) -> str: ...

    def read(self, index: int) -> np.ndarray:
        return self.open(index).decode(1)[0]

    def label(self, index: int) -> int:
        return int(self.labels[index])

    @property
    def labelled(self) -> bool:
        return bool((self.labels != NO_LABEL).any())

    def fingerprint(self) -> str:
        """Changes when samples come, go or change places, as that changes every batch."""
        return hashlib.sha256(self._identity() + self.labels.tobytes()).hexdigest()[:16]

    def _identity(self) -> bytes:
        return b""

    def drop_labels(self) -> None:
        self.labels, self.classes = np.full(len(self), NO_LABEL, np.int32), []


class Names:
    """Many names in two arrays. Python strings would be copied into every forked worker as their
    reference counts change."""

    def __init__(self, names: Sequence[str]) -> None:
        self.text = os.fsencode("\0".join(names) + "\0")
        self.ends = np.flatnonzero(np.frombuffer(self.text, np.uint8) == 0)

    def __getitem__(self, index: int) -> str:
        start = self.ends[index - 1] + 1 if index else 0
        return os.fsdecode(self.text[start : self.ends[index]])


class ArraySource(Source):
    """Images of one size in memory, as (N, H, W, C)."""

    def __init__(
        self, title: str, images: np.ndarray, labels: Sequence[int] | np.ndarray, classes: list[str]
    ) -> None:
        self.title, self.images, self.classes = title, images, classes
        self.labels = np.asarray(labels, np.int32)

    def open(self, index: int) -> Picture:
        return from_array(np.ascontiguousarray(self.images[index]))

    def name(self, index: int) -> str:
        return f"{self.title}/{index}"


class Subset(Source):
    def __init__(self, whole: Source, indexes: np.ndarray) -> None:
        self.whole, self.indexes = whole, indexes
        self.labels, self.classes = whole.labels[indexes], whole.classes

    def open(self, index: int) -> Picture:
        return self.whole.open(int(self.indexes[index]))

    def name(self, index: int) -> str:
        return self.whole.name(int(self.indexes[index]))

    def _identity(self) -> bytes:
        return self.whole._identity() + self.indexes.tobytes()


def share_of_each_class(source: Source, share: float) -> np.ndarray:
    """Positions of at least one image of each class. They do not depend on the seed, and a larger
    share holds a smaller one."""
    shuffled = rng.permutation(rng.key("share"), len(source))
    by_class = shuffled[np.argsort(source.labels[shuffled], kind="stable")]
    starts = np.flatnonzero(np.diff(source.labels[by_class])) + 1
    chosen = [part[: max(1, round(share * len(part)))] for part in np.split(by_class, starts)]
    return np.sort(np.concatenate(chosen))
