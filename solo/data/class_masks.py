"""Masks whose values have been given their classes, so that any process can read them as such."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import numpy as np

from solo import rng
from solo.data import prefetch
from solo.data.decode.decoder import Decoder, UnreadableImage
from solo.data.infer.legend import colour_codes
from solo.data.infer.mask_values import IGNORED, MaskValues, Survey, read_values, survey
from solo.data.sources.base import Source
from solo.data.sources.targets import Masks
from solo.errors import DataError
from solo.progress import activity

_POINTS = 8  # that are kept of each class in a mask


class MaskFacts(NamedTuple):
    """What one pass over a mask has found."""

    shape: tuple[int, ...]
    codes: np.ndarray  # its distinct values, in order
    classes: np.ndarray  # of each code. An ignored one has the number of classes.
    pixels: np.ndarray  # with each code
    border: np.ndarray  # those of them that have a neighbour with another code
    points: np.ndarray  # (P, 2) rows and columns, equally many in each of its classes
    digest: bytes  # of its pixels


@dataclass(frozen=True)
class ClassMasks(Masks):
    """`with_classes` makes them. Every image has a mask."""

    names: list[str] = field(default_factory=list)
    codes: list[int] = field(default_factory=list)  # with which a predicted mask shows each class
    facts: list[MaskFacts] = field(default_factory=list)  # for each image

    def classes(self, index: int, at: tuple[np.ndarray, np.ndarray] | None = None) -> np.ndarray:
        """Each pixel's class, or only those in the rows and columns `at`.

        An ignored pixel has the number of classes.
        """
        facts = self.facts[index]
        values = self.read(index)
        is_same = values.shape[:2] == facts.shape
        if at and is_same:
            values = values[at[0]][:, at[1]]
        values = colour_codes(values) if values.ndim == 3 else values
        positions = np.searchsorted(facts.codes, values).clip(max=len(facts.codes) - 1)
        if not (is_same and np.array_equal(facts.codes[positions], values)):
            raise DataError(f"The mask {self.name(index)} has changed since it was first read.")
        return np.asarray(facts.classes[positions])

    def totals(self, column: str) -> np.ndarray:
        """For each class, its `pixels` or its `border` in all masks."""
        sums = np.zeros(len(self.names) + 1, np.int64)
        for facts in self.facts:
            np.add.at(sums, facts.classes, getattr(facts, column))
        return sums[:-1]

    def digest(self) -> str:
        """Changes when any pixel's class does."""
        digest = hashlib.sha256()
        for facts in self.facts:
            digest.update(facts.digest + facts.classes.astype("<i4").tobytes())
        return digest.hexdigest()[:16]

    def take(self, positions: np.ndarray) -> "ClassMasks":
        facts = [self.facts[position] for position in positions.tolist()]
        return replace(self, places=self.places[positions], facts=facts)


def with_classes(
    sides: dict[str, Source], ignored: Sequence[int] = (), stated: str = ""
) -> MaskValues:
    """Read all masks once, and make the `targets` of each source `ClassMasks`.

    Args:
        sides: sources in which every image has a mask, by what messages call them.
        ignored: values that are no class.
        stated: what `data.mask_values` says, unless the sources were read with it.
    """
    read = {key: _read_all(source, key) for key, source in sides.items()}
    each = {key: cast(Masks, source.targets) for key, source in sides.items()}
    stated = max(masks.stated_values for masks in each.values()) or stated
    values = read_values([found for side in read.values() for found, _ in side], stated, ignored)
    tables = iter(values.tables)
    count = len(values.names)
    for key, masks in each.items():
        facts = [_completed(draft, next(tables), count) for _, draft in read[key]]
        sides[key].targets = ClassMasks(
            masks.sources, masks.places, stated, values.names, values.codes, facts
        )
    return values


def check_size(source: Source, index: int, mask_shape: tuple[int, ...]) -> None:
    """Raise if an image's mask has another size. An unreadable image is left out elsewhere."""
    try:
        picture = source.open(index, Decoder())
        if (picture.height, picture.width) == mask_shape[:2]:
            return
        height, width = picture.decode(1)[0].shape[:2]
    except UnreadableImage:
        return
    if mask_shape[:2] != (height, width):
        raise wrong_size(source, index, mask_shape, (height, width))


def wrong_size(
    source: Source, index: int, mask: tuple[int, ...], image: tuple[int, ...]
) -> DataError:
    return DataError(
        f"The mask {cast(Masks, source.targets).name(index)} is {mask[1]} × {mask[0]} px, but its "
        f"image {source.name(index)} is {image[1]} × {image[0]} px. Give each mask the size of its "
        "image."
    )


def surveyed(source: Source, key: str) -> Iterator[tuple[Survey, np.ndarray]]:
    """What `survey` gives for each image's mask, which must have the size of its image."""
    masks = cast(Masks, source.targets)
    with activity(f"Reading the masks of {key}") as work:
        for index in prefetch.each(source, np.arange(len(source))):
            work.detail = f"{index:,} of {len(source):,}"
            found, positions = survey(masks.open(index), masks.name(index))
            check_size(source, index, positions.shape)
            yield found, positions


def _read_all(source: Source, key: str) -> list[tuple[Survey, MaskFacts]]:
    return [(found, _draft(found, positions)) for found, positions in surveyed(source, key)]


def _draft(found: Survey, positions: np.ndarray) -> MaskFacts:
    """Until the classes are known, it has `_POINTS` points for each code."""
    by_code = np.argsort(positions, axis=None, kind="stable")
    shares = rng.uniform(np.array([rng.key("mask points")]), _POINTS).astype(np.float64)
    ranks = (np.cumsum(found.pixels) - found.pixels)[:, None] + shares * found.pixels[:, None]
    points = np.stack(np.divmod(by_code[ranks.astype(np.int64)], positions.shape[1]), axis=2)
    return MaskFacts(
        shape=positions.shape,
        codes=found.codes,
        classes=np.zeros(0),
        pixels=found.pixels,
        border=found.pixels - found.inner,
        points=points.astype(np.int32),
        digest=hashlib.sha256(positions.tobytes()).digest()[:8],
    )


def _completed(draft: MaskFacts, table: np.ndarray, count: int) -> MaskFacts:
    """A class keeps the points of its most frequent code."""
    by_size = np.argsort(-draft.pixels, kind="stable")
    found, firsts = np.unique(table[by_size], return_index=True)
    points = draft.points[by_size[firsts[found != IGNORED]]].reshape(-1, 2)
    classes = np.where(table == IGNORED, count, table).astype(np.int16)
    return draft._replace(classes=classes, points=points)
