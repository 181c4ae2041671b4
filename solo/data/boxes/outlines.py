"""Objects' polygons and run-length codes, kept as bytes, and the masks that they make."""

import array
import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from solo.config.blocks.data import MAX_PIXELS
from solo.data.boxes.frames import Frame, frame_of, turned_mask
from solo.data.decode.decoder import UnreadableImage
from solo.data.decode.formats import Samples
from solo.data.infer.legend import IGNORE
from solo.data.sources.base import Source

BACKGROUND = "background"
DAMAGED = b"!"
_POLYGONS, _RUNS, _CODED_RUNS = b"P", b"R", b"C"
_REACH = 4  # how many of its sides a polygon may lie outside the image
_LONGEST_OUTLINE = 2_000_000  # pixels; pycocotools takes 40 bytes for each
_LONGEST_NUMBER = 7  # characters, of 5 bits each


def of_polygons(polygons: Sequence[Sequence[float]]) -> bytes:
    """Each is x, y, x, y and so on. Lines and points are left out."""
    values = array.array("f")
    for points in polygons:
        if len(points) % 2 or not math.isfinite(sum(points)):
            raise ValueError("a polygon is not pairs of finite numbers")
        if len(points) >= 6:
            values.fromlist([*points, math.nan])
    return _POLYGONS + values.tobytes() if values else b""


def of_runs(code: dict[str, Any]) -> bytes:
    """From COCO's RLE, with its `counts` as a list or as text."""
    height, width = map(int, code["size"])
    size = array.array("I", [height, width]).tobytes()
    if isinstance(code["counts"], str):
        return _CODED_RUNS + size + code["counts"].encode("ascii")
    return _RUNS + size + array.array("I", map(int, code["counts"])).tobytes()


def corners_of(outline: bytes) -> tuple[float, float, float, float]:
    if outline.startswith(_POLYGONS):
        points = np.concatenate(_polygons(outline))
        return (*points.min(0).tolist(), *points.max(0).tolist())
    inside = _from_runs(outline)
    rows, columns = np.flatnonzero(inside.any(1)), np.flatnonzero(inside.any(0))
    if not len(rows):
        return 0, 0, 0, 0
    return float(columns[0]), float(rows[0]), float(columns[-1] + 1), float(rows[-1] + 1)


def _polygons(outline: bytes) -> list[np.ndarray]:
    values = np.frombuffer(outline[1:], np.float32).astype(np.float64)
    parts = np.split(values, np.flatnonzero(np.isnan(values)) + 1)[:-1]
    return [part[:-1].reshape(-1, 2) for part in parts]


def _runs_of_polygons(polygons: list[np.ndarray], height: int, width: int) -> np.ndarray:
    """The limits are checked first, since pycocotools' C code trusts its input."""
    from pycocotools import mask as coco

    if max(np.abs(points).max() for points in polygons) > _REACH * max(height, width):
        raise ValueError("a polygon lies far outside the image")
    if sum(np.abs(np.diff(points, axis=0)).sum() for points in polygons) > _LONGEST_OUTLINE:
        raise ValueError(f"a polygon is over {_LONGEST_OUTLINE:,} px long")
    codes = coco.frPyObjects([points.ravel().tolist() for points in polygons], height, width)
    return _counts(coco.merge(codes)["counts"])


def _runs(outline: bytes) -> tuple[np.ndarray, tuple[int, int]]:
    """An RLE's runs and its size. They go down each column, outside and inside by turns."""
    if outline == DAMAGED:
        raise ValueError("a segmentation is neither pairs of finite numbers nor an RLE")
    height, width = np.frombuffer(outline[1:9], np.uint32).tolist()
    if outline.startswith(_CODED_RUNS):
        counts = _counts(outline[9:])
    else:
        counts = np.frombuffer(outline[9:], np.uint32).astype(np.int64)
    if not 0 < height * width <= MAX_PIXELS or counts.sum() != height * width or counts.min() < 0:
        raise ValueError("an RLE does not add up to its size")
    return counts, (height, width)


def _from_runs(outline: bytes) -> np.ndarray:
    counts, (height, width) = _runs(outline)
    return np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(width, height).T


def _counts(text: bytes) -> np.ndarray:
    """The runs in COCO's text, which must add up before any mask is made of them.

    A number is signed, has five bits in each character, and from the fourth on is a difference.
    """
    digits = np.frombuffer(text, np.uint8).astype(np.int64) - 48
    if not len(digits) or digits.min() < 0 or digits.max() > 63 or digits[-1] & 32:
        raise ValueError("an RLE is damaged")
    lasts = np.flatnonzero(digits < 32)
    lengths = np.diff(lasts, prepend=-1)
    if lengths.max() > _LONGEST_NUMBER:
        raise ValueError("an RLE is damaged")
    firsts = lasts - lengths + 1
    places = np.arange(len(digits)) - np.repeat(firsts, lengths)
    counts = np.add.reduceat((digits & 31) << 5 * places, firsts)
    counts -= (digits[lasts] >> 4) << 5 * lengths
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return counts


def _runs_of_mask(inside: np.ndarray) -> np.ndarray:
    changes = np.flatnonzero(np.diff(inside.T.ravel(), prepend=False))
    return np.diff([0, *changes, inside.size])


def _paint(columns: np.ndarray, runs: np.ndarray, value: int) -> None:
    """`columns` are a mask's, end to end. Only those that the object spans are touched."""
    inner = runs[1 : len(runs) // 2 * 2]
    inside = np.repeat(np.arange(len(inner)) % 2 == 0, inner)
    columns[runs[0] : runs[0] + len(inside)][inside] = value


def _stretched(values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    if values.shape == tuple(shape):
        return values
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int)
        for new, old in zip(shape, values.shape, strict=True)
    )
    return values[rows][:, columns]


@dataclass(frozen=True)
class Shapes:
    """The columns that masks are drawn from, with a row for each object."""

    spans: np.ndarray  # (N, 2) each image's first row, and its number of rows
    outlines: np.ndarray  # uint8, end to end
    starts: np.ndarray  # (rows + 1,) in `outlines`
    corners: np.ndarray  # (rows, 4) in the upright image
    classes: np.ndarray
    is_crowd: np.ndarray
    is_relative: np.ndarray

    def outline(self, row: int) -> bytes:
        """Empty for an object that has only a box."""
        return self.outlines[self.starts[row] : self.starts[row + 1]].tobytes()


class OutlineMasks(Source):
    """For each of the `images`, a mask that is drawn on request.

    It is 0 for the background, and 1 more than a class's position in `names`. A smaller object
    covers a larger one. Crowds are ignored where no object covers them, and so are the boxes of
    objects without an outline.
    """

    def __init__(
        self, images: Source, shapes: Shapes, frames: np.ndarray, names: list[str]
    ) -> None:
        self.images = images
        self.shapes = shapes
        self.frames = frames
        self.labels = np.full(len(images), -1, np.int32)
        self.classes = []
        self.void = 255 if len(names) < 255 else 65535
        self.value_names = {0: BACKGROUND, **dict(enumerate(names, 1)), self.void: IGNORE}

    def name(self, index: int) -> str:
        return f"{self.images.name(index)} (polygons)"

    def stored(self, index: int) -> Samples:
        frame = Frame(*self.frames[index].tolist())
        if not frame.height:
            frame = Frame(1, 1, 1, 1, 1)
            with contextlib.suppress(UnreadableImage):  # which those who read the image will report
                frame = frame_of(self.images, index)
        try:
            mask = self._drawn(index, frame)
        except ValueError as error:
            raise UnreadableImage(self.name(index), str(error)) from error
        return Samples(np.ascontiguousarray(mask)[..., None], False, "array")

    def _drawn(self, index: int, frame: Frame) -> np.ndarray:
        shapes = self.shapes
        shape = frame.height, frame.width
        height, width = shape[::-1] if frame.turn > 4 else shape  # before the EXIF rotation
        first, count = shapes.spans[index].tolist()
        rows = range(first, first + count)
        runs = {n: self._runs(n, frame, height, width) for n in rows if shapes.outline(n)}
        columns = np.zeros(height * width, np.min_scalar_type(self.void))
        for row in sorted(runs, key=lambda n: (not shapes.is_crowd[n], -runs[n][1::2].sum())):
            value = self.void if shapes.is_crowd[row] else shapes.classes[row] + 1
            _paint(columns, runs[row], value)
        mask = turned_mask(columns.reshape(width, height).T, frame.turn)
        for row in set(rows) - runs.keys():
            corners = shapes.corners[row] * (shape[::-1] * 2 if shapes.is_relative[row] else 1)
            left, top, right, bottom = corners.clip(0).round().astype(int).tolist()
            box = mask[top:bottom, left:right]
            box[box == 0] = self.void
        return mask

    def _runs(self, row: int, frame: Frame, height: int, width: int) -> np.ndarray:
        """An object's runs in a mask of this size."""
        outline = self.shapes.outline(row)
        stated = frame.stated_height, frame.stated_width
        if outline.startswith(_POLYGONS):
            scale = np.divide([width, height], 1 if self.shapes.is_relative[row] else stated[::-1])
            polygons = [(points * scale).round(3) for points in _polygons(outline)]
            return _runs_of_polygons(polygons, height, width)
        runs, size = _runs(outline)
        if size == (height, width):
            return runs
        if size != stated:
            raise ValueError("an RLE has another size than its image")
        return _runs_of_mask(_stretched(_from_runs(outline), (height, width)))
