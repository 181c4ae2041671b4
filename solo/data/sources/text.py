"""Many short strings, held without a Python object for each."""

import hashlib
import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")
_AT_A_TIME = 10_000


class Names:
    """Many names in two arrays. Python strings would be copied into every forked worker as their
    reference counts change."""

    def __init__(self, names: Iterable[str]) -> None:
        self.text = b"".join(map(packed, in_chunks(names)))
        self.ends = _ends(self.text)

    @classmethod
    def of_packed(cls, pieces: Iterable[bytes]) -> "Names":
        """From what `packed` returned."""
        names = cls(())
        names.text = b"".join(pieces)
        names.ends = _ends(names.text)
        return names

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: int) -> str:
        start = self.ends[index - 1] + 1 if index else 0
        return os.fsdecode(self.text[start : self.ends[index]])

    def __iter__(self) -> Iterator[str]:
        start = 0
        for first in range(0, len(self), _AT_A_TIME):
            end = self.ends[min(first + _AT_A_TIME, len(self)) - 1]
            yield from os.fsdecode(self.text[start:end]).split("\0")
            start = end + 1

    def without_shared_folder(self) -> bytes:
        """The text, with the folders that all names start with taken off."""
        text = b"\0" + self.text
        folder = text[: self.ends[0] + 1]
        while folder := folder[: folder.rfind(b"/", 0, -1) + 1]:
            if text.count(folder) == len(self):
                return text.replace(folder, b"\0")[1:]
        return self.text


def in_chunks(items: Iterable[T], size: int = _AT_A_TIME) -> Iterator[list[T]]:
    remaining = iter(items)
    while chunk := list(itertools.islice(remaining, size)):
        yield chunk


def packed(names: Iterable[str]) -> bytes:
    return os.fsencode("\0".join(names) + "\0")


def _ends(text: bytes) -> np.ndarray:
    return np.flatnonzero(np.frombuffer(text, np.uint8) == 0)


class Coded(NamedTuple):
    """A column of text with each value stored once: row i holds `values[codes[i]]`."""

    codes: np.ndarray
    values: list[str]

    @classmethod
    def of(cls, cells: Iterable[str]) -> "Coded":
        numbers: dict[str, int] = defaultdict(itertools.count().__next__)
        return cls(np.fromiter(map(numbers.__getitem__, cells), np.int32), list(numbers))

    def renamed(self, values: Iterable[str]) -> "Coded":
        """With a new text for each value. Those that become equal are joined."""
        new = Coded.of(values)
        return Coded(new.codes[self.codes], new.values)


def composed(name: str) -> str:
    """macOS writes é as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def words(name: str) -> list[str]:
    """`trainImages_2017` has the words `train` and `images`."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def id_of(content: bytes) -> int:
    """A 63-bit number that stands for `content`."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8]) >> 1
