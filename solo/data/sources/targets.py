"""Targets that are not one class for each image: numbers, several labels, masks and boxes.

Pretraining ignores them, and evaluation uses them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, Protocol, Self

import numpy as np

from solo.data.decode.decoder import UnreadableImage
from solo.data.decode.formats import Samples
from solo.data.decode.masks import Mask, decode_mask
from solo.errors import DataError

__all__ = ["Boxes", "ImageBoxes", "Masks", "MultiLabels", "Numbers", "Targets"]

ABSENT = -1  # as a position: no row


class Pictures(Protocol):
    """As much of a `Source` as it takes to read its files."""

    def stored(self, index: int) -> bytes | Samples: ...

    def name(self, index: int) -> str: ...


def rows_at(values: np.ndarray, positions: np.ndarray, fill: float) -> np.ndarray:
    """`values[positions]`, with `fill` where a position is `ABSENT`."""
    rows = values[positions]
    rows[positions == ABSENT] = fill
    return rows


@dataclass(frozen=True)
class Numbers:
    """Regression targets."""

    kind: ClassVar = "numbers"
    names: list[str]
    values: np.ndarray  # (N, len(names)) float32; NaN is unknown

    @property
    def known(self) -> np.ndarray:
        return np.asarray(np.isfinite(self.values).all(1))

    def take(self, positions: np.ndarray) -> "Numbers":
        return Numbers(self.names, rows_at(self.values, positions, np.nan))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if len({len(part.names) for part in parts}) > 1:
            raise DataError("The tables hold different numbers of targets for each image.")
        return cls(parts[0].names, np.concatenate([part.values for part in parts]))


@dataclass(frozen=True)
class MultiLabels:
    """Any number of labels for each image."""

    kind: ClassVar = "multilabel"
    names: list[str]
    values: np.ndarray  # (N, len(names)) int8: 1 present, 0 absent, -1 unknown

    @property
    def known(self) -> np.ndarray:
        return np.asarray((self.values >= 0).any(1))

    def take(self, positions: np.ndarray) -> "MultiLabels":
        return MultiLabels(self.names, rows_at(self.values, positions, -1))

    def with_names(self, names: list[str]) -> "MultiLabels":
        """With a column for each of `names`, which must hold all of ours."""
        values = np.zeros((len(self.values), len(names)), np.int8)
        values[~self.known] = -1
        values[:, [names.index(name) for name in self.names]] = self.values
        return MultiLabels(names, values)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        names = list(dict.fromkeys(name for part in parts for name in part.names))
        return cls(names, np.concatenate([part.with_names(names).values for part in parts]))


@dataclass(frozen=True)
class Masks:
    """A segmentation mask for each image, read on request."""

    kind: ClassVar = "masks"
    sources: list[Pictures]  # the mask files
    places: np.ndarray  # (N, 2): which of `sources`, and the position in it; -1 for no mask
    stated_values: str = ""  # what `data.mask_values` says of them

    @classmethod
    def at(cls, source: Pictures, positions: np.ndarray) -> Self:
        return cls([source], np.stack([np.minimum(positions, 0), positions], axis=1))

    @property
    def known(self) -> np.ndarray:
        return self.places[:, 1] >= 0

    def find(self, index: int) -> tuple[Pictures, int]:
        number, position = self.places[index].tolist()
        if position < 0:
            raise UnreadableImage(f"mask {index}", "the image has no mask")
        return self.sources[number], position

    def name(self, index: int) -> str:
        source, position = self.find(index)
        return source.name(position)

    def open(self, index: int) -> Mask:
        source, position = self.find(index)
        mask = decode_mask(source.stored(position), source.name(position))
        return mask._replace(names=getattr(source, "value_names", None))

    def read(self, index: int) -> np.ndarray:
        """The file's own values: H×W integers (a palette's indexes), or H×W×3 for colours."""
        return self.open(index).values

    def take(self, positions: np.ndarray) -> "Masks":
        return replace(self, places=rows_at(self.places, positions, ABSENT))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        sources: list[Pictures] = []
        places = []
        for part in parts:
            places.append(part.places + np.array([len(sources), 0]))
            sources += part.sources
        return cls(sources, np.concatenate(places), max(part.stated_values for part in parts))


class ImageBoxes(NamedTuple):
    """The boxes of one image. Each lies inside it, and has an area."""

    corners: np.ndarray  # (M, 4) float xmin, ymin, xmax and ymax, in the upright image's pixels
    classes: np.ndarray  # (M,) positions in `names`
    is_crowd: np.ndarray  # (M,) a region of many objects, where no answer is right or wrong


@dataclass(frozen=True)
class Findings:
    """What was amiss in a whole collection's annotations. The keys are the images' names."""

    cut: dict[str, int] = field(default_factory=dict)  # boxes that crossed the edge
    dropped: dict[str, int] = field(default_factory=dict)  # boxes without an area in the image
    wrong_size: dict[str, str] = field(default_factory=dict)  # the two sizes, and what was done
    without_image: list[str] = field(default_factory=list)  # annotations


@dataclass(frozen=True)
class Boxes:
    """Any number of boxes for each image."""

    kind: ClassVar = "boxes"
    names: list[str]
    spans: np.ndarray  # (N, 2) the first row of an image's boxes and their number; -1 if unknown
    corners: np.ndarray  # (rows, 4) xmin, ymin, xmax and ymax
    classes: np.ndarray  # (rows,)
    is_crowd: np.ndarray  # (rows,)
    is_relative: np.ndarray  # (rows,) whether the corners are fractions of the sides, not pixels
    masks: Masks | None = None  # drawn from the objects' polygons, on request
    findings: Findings = field(default_factory=Findings)

    @property
    def known(self) -> np.ndarray:
        """Also true for an image that is known to show no object."""
        return self.spans[:, 1] >= 0

    @property
    def counts(self) -> np.ndarray:
        return np.maximum(self.spans[:, 1], 0)

    def of(self, index: int, height: int, width: int) -> ImageBoxes:
        """For an image of this size. A box that crosses the edge is cut there."""
        first, count = self.spans[index].tolist()
        rows = slice(first, first + count)
        sides = np.array([width, height] * 2, np.float64)
        corners = (self.corners[rows] * np.where(self.is_relative[rows, None], sides, 1)).clip(
            0, sides
        )
        has_area = (corners[:, 2:] > corners[:, :2]).all(1)
        return ImageBoxes(
            corners[has_area], self.classes[rows][has_area], self.is_crowd[rows][has_area]
        )

    def rows(self) -> np.ndarray:
        """Those of the images' boxes, image by image."""
        starts = np.cumsum(self.counts) - self.counts
        return np.repeat(self.spans[:, 0] - starts, self.counts) + np.arange(self.counts.sum())

    def take(self, positions: np.ndarray) -> "Boxes":
        masks = self.masks and self.masks.take(positions)
        return replace(self, spans=rows_at(self.spans, positions, ABSENT), masks=masks)

    def with_names(self, names: list[str]) -> "Boxes":
        """With the classes as positions in `names`, which must hold all of ours."""
        numbers = np.array([names.index(name) for name in self.names], np.int64)
        return replace(self, names=names, classes=numbers[self.classes])

    def as_masks(self) -> Masks | None:
        """From the polygons of the annotations, if they have any."""
        return self.masks

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        names = list(dict.fromkeys(name for part in parts for name in part.names))
        each = [part.with_names(names) for part in parts]
        starts = np.cumsum([0, *(len(part.corners) for part in parts)])
        spans = [
            part.spans + np.array([start, 0]) for part, start in zip(parts, starts, strict=False)
        ]
        columns = ("corners", "classes", "is_crowd", "is_relative")
        corners, classes, is_crowd, is_relative = (
            np.concatenate([getattr(part, name) for part in each]) for name in columns
        )
        masks = None
        if any(part.masks for part in parts):
            masks = Masks.join([p.masks or Masks([], np.full_like(p.spans, ABSENT)) for p in parts])
        return cls(names, np.concatenate(spans), corners, classes, is_crowd, is_relative, masks)


Targets = Numbers | MultiLabels | Masks | Boxes
