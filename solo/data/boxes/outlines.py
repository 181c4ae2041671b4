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


def _from_polygons(polygons: list[np.ndarray], height: int, width: int) -> np.ndarray:
    """pycocotools' C code trusts its input."""
    from pycocotools import mask as coco

    if max(np.abs(points).max() for points in polygons) > _REACH * max(height, width):
        raise ValueError("a polygon lies far outside the image")
    if sum(np.abs(np.diff(points, axis=0)).sum() for points in polygons) > _LONGEST_OUTLINE:
        raise ValueError(f"a polygon is over {_LONGEST_OUTLINE:,} px long")
    codes = coco.frPyObjects([points.ravel().tolist() for points in polygons], height, width)
    return _filled(_counts(coco.merge(codes)["counts"]), height, width)


def _from_runs(outline: bytes) -> np.ndarray:
    if outline == DAMAGED:
        raise ValueError("a segmentation is neither pairs of finite numbers nor an RLE")
    height, width = np.frombuffer(outline[1:9], np.uint32).tolist()
    if outline.startswith(_CODED_RUNS):
        return _filled(_counts(outline[9:]), height, width)
    return _filled(np.frombuffer(outline[9:], np.uint32).astype(np.int64), height, width)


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


def _filled(counts: np.ndarray, height: int, width: int) -> np.ndarray:
    if not 0 < height * width <= MAX_PIXELS or counts.sum() != height * width or counts.min() < 0:
        raise ValueError("an RLE does not add up to its size")
    return np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(width, height).T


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
        mask = np.zeros(shape, np.min_scalar_type(self.void))
        sizes = np.full(shape, np.iinfo(np.int32).max, np.int32)  # of the object on each pixel
        first, count = shapes.spans[index].tolist()
        for row in range(first, first + count):
            inside = self._inside(row, frame)
            is_void = shapes.is_crowd[row] or shapes.starts[row] == shapes.starts[row + 1]
            size = mask.size + 1 if is_void else np.count_nonzero(inside)
            on_top = inside & (sizes >= size)
            mask[on_top] = self.void if is_void else shapes.classes[row] + 1
            sizes[on_top] = size
        return mask

    def _inside(self, row: int, frame: Frame) -> np.ndarray:
        shapes = self.shapes
        shape = frame.height, frame.width
        outline = shapes.outlines[shapes.starts[row] : shapes.starts[row + 1]].tobytes()
        if not outline:
            corners = shapes.corners[row] * (shape[::-1] * 2 if shapes.is_relative[row] else 1)
            left, top, right, bottom = corners.clip(0).round().astype(int).tolist()
            inside = np.zeros(shape, bool)
            inside[top:bottom, left:right] = True
            return inside
        height, width = shape[::-1] if frame.turn > 4 else shape
        stated = frame.stated_height, frame.stated_width
        if outline.startswith(_POLYGONS):
            scale = np.divide([width, height], 1 if shapes.is_relative[row] else stated[::-1])
            inside = _from_polygons(
                [(p * scale).round(3) for p in _polygons(outline)], height, width
            )
        else:
            inside = _from_runs(outline)
            if inside.shape not in (stated, (height, width)):
                raise ValueError("an RLE has another size than its image")
        return turned_mask(_stretched(inside, (height, width)), frame.turn)
