"""A source is a length and, for each position, an image, a label and a name."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from solo import rng
from solo.batch import NO_LABEL
from solo.data.boxes.documents import Document
from solo.data.decode.decoder import Decoder, Picture
from solo.data.decode.formats import Samples
from solo.data.infer.description import Description
from solo.data.infer.tables import Table, TableRows
from solo.data.sources.blocks import Blocks
from solo.data.sources.extras import Extras
from solo.data.sources.large_arrays import StoredRows, chunks, constant
from solo.data.sources.list_format import Opened
from solo.data.sources.targets import ABSENT, Targets
from solo.data.sources.text import Coded, composed
from solo.errors import DataError

__all__ = ["ArraySource", "Chain", "Source", "Subset", "share_of_each_class"]

NO_GROUP = 0


class Source(ABC):
    labels: np.ndarray  # (N,) int32 positions in `classes`, or -1
    classes: list[str]
    companions: Sequence["Source"] = ()  # each sample's second image, its third, and so on
    targets: Targets | None = None  # numbers, several labels, masks or boxes
    groups: np.ndarray | None = None  # (N,) int64 ids, which mean the same in every source
    splits: Coded | None = None  # each image's split, until one is chosen; "" is in all of them
    # (N, 2) in a pack: the length and the digest of the file that each image was made from
    made_from: np.ndarray | StoredRows | None = None
    remote_bytes = 0  # about how much its images take in a bucket; 0 if they are on this machine
    table: TableRows | None = None  # the rows that describe these images, if a table does
    extras: Extras | None = None  # what training's batches carry as `batch.extras`
    # Of a collection of several paths: where each path's images begin, and where the last end.
    path_starts: np.ndarray | None = None
    opened: Opened | None = None  # what the user named, if this is a collection or a part of one
    document: Document | None = None  # annotations that came with it, until they become `targets`
    description = Description()  # where each of these came from

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def stored(self, index: int) -> bytes | Samples:
        """An image file's content, or pixels that need no decoding."""

    @abstractmethod
    def name(self, index: int) -> str: ...

    def blocks(self) -> Blocks:
        """Which images lie side by side. They are the same on a disk and in a bucket."""
        return Blocks.even(len(self))

    def fetch(self, index: int, with_block: bool) -> None:  # noqa: B027
        """Bring an image from its bucket into the cache, by itself or with all of its block.

        Threads call it ahead of `stored`, which must also work without it.
        """

    def open(self, index: int, decoder: Decoder) -> Picture:
        image = self.stored(index)
        name = self.name(index)
        return decoder.open(image, name) if isinstance(image, bytes) else decoder.wrap(image, name)

    def read(self, index: int, decoder: Decoder | None = None) -> np.ndarray:
        return self.open(index, decoder or Decoder()).decode(1)[0]

    def label(self, index: int) -> int:
        return int(self.labels[index])

    @property
    def labelled(self) -> bool:
        return any((self.labels[rows] != NO_LABEL).any() for rows in chunks(len(self)))

    def describe(self, note: str = "", **parts: Any) -> None:
        """Record where some `parts` of the description come from, and add a `note` to it."""
        notes = (*self.description.notes, note) if note else self.description.notes
        self.description = replace(self.description, notes=notes, **parts)

    @property
    def group_ids(self) -> np.ndarray:
        """`groups`, also where there are none."""
        return constant(len(self), NO_GROUP, np.int64) if self.groups is None else self.groups

    @property
    def table_rows(self) -> TableRows:
        """`table`, also where there is none."""
        return self.table or TableRows([], np.full(len(self), ABSENT))

    def group_numbers(self) -> np.ndarray:
        """Each image's group, counted from 0. An image without a group is alone in one."""
        if self.groups is None:
            return np.arange(len(self))
        ids = np.where(self.groups == NO_GROUP, -1 - np.arange(len(self)), self.groups)
        return np.unique(ids, return_inverse=True)[1]

    def fingerprint(self, rootless: bool = False) -> str:
        """Changes when samples come, go or change places, as that changes every batch.

        A list may spell out the folder that holds all its images. `rootless` leaves that out.
        """
        digest = hashlib.sha256(self._identity(rootless))
        for rows in chunks(len(self)):
            digest.update(self.labels[rows].tobytes())
        return digest.hexdigest()[:16]

    def _identity(self, rootless: bool = False) -> bytes:
        return b""

    def drop_labels(self) -> None:
        self.labels = constant(len(self), NO_LABEL, np.int32)
        self.classes = []
        if not self.targets:
            self.describe(labels=None)

    def label_by(self, names: Iterable[str] | Coded) -> None:
        """From each image's class name; "" is no class."""
        coded = names if isinstance(names, Coded) else Coded.of(names)
        spellings = [composed(name) for name in coded.values]
        used = {spellings[code] for code in np.unique(coded.codes).tolist()}
        self.classes = in_order(used - {""})
        numbers = {name: number for number, name in enumerate(self.classes)}
        table = np.array([numbers.get(name, NO_LABEL) for name in spellings], np.int32)
        self.labels = table[coded.codes]

    def class_names(self) -> Coded:
        """Each image's class name, as `label_by` takes them."""
        return Coded(self.labels + 1, ["", *self.classes])

    def labels_in(self, classes: list[str]) -> np.ndarray:
        """The labels as positions in `classes`, which must hold all of ours."""
        numbers = {name: number for number, name in enumerate(classes)}
        table = np.array([*(numbers[name] for name in self.classes), NO_LABEL], np.int32)
        return table[self.labels]


def in_order(classes: set[str]) -> list[str]:
    numbered = all(name.isdecimal() for name in classes)
    return sorted(classes, key=lambda name: (len(name) if numbered else 0, name))


class ArraySource(Source):
    """Images of one size in memory, as (N, H, W, C)."""

    def __init__(
        self, title: str, images: np.ndarray, labels: Sequence[int] | np.ndarray, classes: list[str]
    ) -> None:
        self.title = title
        self.images = images
        self.classes = classes
        self.labels = np.asarray(labels, np.int32)

    def stored(self, index: int) -> Samples:
        return Samples(self.images[index], False, "array")

    def name(self, index: int) -> str:
        return f"{self.title}/{index}"


class Subset(Source):
    def __init__(self, whole: Source, indexes: np.ndarray) -> None:
        self.whole = whole
        self.indexes = indexes
        self.labels = whole.labels[indexes]
        self.classes = whole.classes
        self.companions = [Subset(companion, indexes) for companion in whole.companions]
        self.remote_bytes = whole.remote_bytes  # since its blocks hold the other images too
        self.description = whole.description
        self.opened = whole.opened
        self.table = whole.table and whole.table.take(indexes)
        self.extras = whole.extras and whole.extras.take(indexes)
        if whole.targets:
            self.targets = whole.targets.take(indexes)
        if whole.groups is not None:
            self.groups = whole.groups[indexes]
        if whole.splits:
            self.splits = Coded(whole.splits.codes[indexes], whole.splits.values)

    def stored(self, index: int) -> bytes | Samples:
        return self.whole.stored(int(self.indexes[index]))

    def name(self, index: int) -> str:
        return self.whole.name(int(self.indexes[index]))

    def blocks(self) -> Blocks:
        return self.whole.blocks().take(self.indexes)

    def fetch(self, index: int, with_block: bool) -> None:
        self.whole.fetch(int(self.indexes[index]), with_block)

    def _identity(self, rootless: bool = False) -> bytes:
        return self.whole._identity(rootless) + self.indexes.tobytes()


class Chain(Source):
    """Several sources, one after another. Classes of one name are one class."""

    def __init__(self, parts: Sequence[Source]) -> None:
        self.parts = parts
        self.starts = np.cumsum([0, *map(len, parts)])
        self.classes = in_order({name for part in parts for name in part.classes})
        if self.classes:
            self.labels = np.concatenate([part.labels_in(self.classes) for part in parts])
        else:
            self.labels = constant(int(self.starts[-1]), NO_LABEL, np.int32)
        self.remote_bytes = sum(part.remote_bytes for part in parts)
        self.description = Description.join(part.description for part in parts)
        self.targets = _joined_targets(parts)
        self.splits = _joined_splits(parts)
        if any(part.table for part in parts):
            self.table = _joined_tables(parts)
        if any(part.groups is not None for part in parts):
            self.groups = np.concatenate([part.group_ids for part in parts])

    def find(self, index: int) -> tuple[Source, int]:
        """The part that holds an image, and the image's position in it."""
        number = int(np.searchsorted(self.starts, index, side="right")) - 1
        return self.parts[number], int(index - self.starts[number])

    def stored(self, index: int) -> bytes | Samples:
        part, position = self.find(index)
        return part.stored(position)

    def name(self, index: int) -> str:
        part, position = self.find(index)
        return part.name(position)

    def blocks(self) -> Blocks:
        return Blocks.join([part.blocks() for part in self.parts])

    def fetch(self, index: int, with_block: bool) -> None:
        part, position = self.find(index)
        part.fetch(position, with_block)

    def _identity(self, rootless: bool = False) -> bytes:
        return "".join(part.fingerprint(rootless) for part in self.parts).encode()


def _joined_targets(parts: Sequence[Source]) -> Targets | None:
    found = [part.targets for part in parts if part.targets]
    if not found:
        return None
    if len(kinds := {targets.kind for targets in found}) > 1:
        raise DataError(f"Images with different targets cannot be joined: {', '.join(kinds)}.")
    if kinds.isdisjoint(("masks", "boxes")) and any(part.classes and part.table for part in parts):
        raise DataError(
            f"Some of the tables hold classes, and others {found[0].kind}. Set data.label_type "
            "(--label-type) to what they all hold."
        )
    each = [part.targets or found[0].take(np.full(len(part), ABSENT)) for part in parts]
    return type(found[0]).join(each)  # type: ignore[arg-type]


def _joined_tables(parts: Sequence[Source]) -> TableRows:
    tables: list[Table] = []
    rows = []
    for part in parts:
        own = part.table_rows
        start = sum(table.length for table in tables)
        rows.append(np.where(own.rows == ABSENT, ABSENT, start + own.rows))
        tables += own.tables
    return TableRows(tables, np.concatenate(rows))


def _joined_splits(parts: Sequence[Source]) -> Coded | None:
    if not any(part.splits for part in parts):
        return None
    codes = []
    names: list[str] = []
    for part in parts:
        splits = part.splits or Coded(np.zeros(len(part), np.int32), [""])
        codes.append(splits.codes + len(names))
        names += splits.values
    return Coded(np.concatenate(codes), names).renamed(names)


def share_of_each_class(source: Source, share: float, purpose: str) -> np.ndarray:
    """Positions of at least one image of each class. They do not depend on the seed, and a larger
    share holds a smaller one."""
    shuffled = rng.permutation(rng.key(purpose), len(source))
    by_class = shuffled[np.argsort(source.labels[shuffled], kind="stable")]
    starts = np.flatnonzero(np.diff(source.labels[by_class])) + 1
    chosen = [part[: max(1, round(share * len(part)))] for part in np.split(by_class, starts)]
    return np.sort(np.concatenate(chosen))
