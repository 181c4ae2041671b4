"""A source is a length and, for each position, an image, a label and a name."""

import hashlib
import os
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from solo import rng
from solo.batch import NO_LABEL
from solo.data.decode.decoder import Decoder, Picture
from solo.data.decode.formats import Samples


class Source(ABC):
    labels: np.ndarray  # (N,) int32 positions in `classes`, or -1
    classes: list[str]

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def stored(self, index: int) -> bytes | Samples:
        """An image file's content, or pixels that need no decoding."""

    @abstractmethod
    def name(self, index: int) -> str: ...

    def open(self, index: int, decoder: Decoder) -> Picture:
        image, name = self.stored(index), self.name(index)
        return decoder.open(image, name) if isinstance(image, bytes) else decoder.wrap(image, name)

    def read(self, index: int, decoder: Decoder | None = None) -> np.ndarray:
        return self.open(index, decoder or Decoder()).decode(1)[0]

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

    def label_by(self, names: Sequence[str]) -> None:
        """From each image's class name; "" is no class."""
        spellings = {name: composed(name) for name in set(names)}
        self.classes = _in_order(set(spellings.values()) - {""})
        numbers = {name: number for number, name in enumerate(self.classes)}
        table = {name: numbers.get(spelling, NO_LABEL) for name, spelling in spellings.items()}
        self.labels = np.fromiter(map(table.__getitem__, names), np.int32, len(names))

    def labels_in(self, classes: list[str]) -> np.ndarray:
        """The labels as positions in `classes`, which must hold all of ours."""
        numbers = {name: number for number, name in enumerate(classes)}
        table = np.array([*(numbers[name] for name in self.classes), NO_LABEL], np.int32)
        return table[self.labels]


def composed(name: str) -> str:
    """macOS writes é as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def _in_order(classes: set[str]) -> list[str]:
    numbered = all(name.isdecimal() for name in classes)
    return sorted(classes, key=lambda name: (len(name) if numbered else 0, name))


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

    def stored(self, index: int) -> Samples:
        return Samples(self.images[index], False, "array")

    def name(self, index: int) -> str:
        return f"{self.title}/{index}"


class Subset(Source):
    def __init__(self, whole: Source, indexes: np.ndarray) -> None:
        self.whole, self.indexes = whole, indexes
        self.labels, self.classes = whole.labels[indexes], whole.classes

    def stored(self, index: int) -> bytes | Samples:
        return self.whole.stored(int(self.indexes[index]))

    def name(self, index: int) -> str:
        return self.whole.name(int(self.indexes[index]))

    def _identity(self) -> bytes:
        return self.whole._identity() + self.indexes.tobytes()


class Chain(Source):
    """Several sources, one after another. Classes of one name are one class."""

    def __init__(self, parts: Sequence[Source]) -> None:
        self.parts, self.starts = parts, np.cumsum([0, *map(len, parts)])
        self.classes = _in_order({name for part in parts for name in part.classes})
        self.labels = np.concatenate([part.labels_in(self.classes) for part in parts])

    def _find(self, index: int) -> tuple[Source, int]:
        number = int(np.searchsorted(self.starts, index, side="right")) - 1
        return self.parts[number], int(index - self.starts[number])

    def stored(self, index: int) -> bytes | Samples:
        part, position = self._find(index)
        return part.stored(position)

    def name(self, index: int) -> str:
        part, position = self._find(index)
        return part.name(position)

    def _identity(self) -> bytes:
        return "".join(part.fingerprint() for part in self.parts).encode()


def share_of_each_class(source: Source, share: float, purpose: str) -> np.ndarray:
    """Positions of at least one image of each class. They do not depend on the seed, and a larger
    share holds a smaller one."""
    shuffled = rng.permutation(rng.key(purpose), len(source))
    by_class = shuffled[np.argsort(source.labels[shuffled], kind="stable")]
    starts = np.flatnonzero(np.diff(source.labels[by_class])) + 1
    chosen = [part[: max(1, round(share * len(part)))] for part in np.split(by_class, starts)]
    return np.sort(np.concatenate(chosen))
