"""What an annotation file says, in one form for all formats."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from solo.config.blocks.data import BoxFormat
from solo.data.sources.text import composed
from solo.errors import DataError

UNSTATED = (0, 0)  # as a size
ONE_CLASS = "object"  # for boxes without a label
_FARTHEST = 1e9

Four = tuple[float, float, float, float]


class Object(NamedTuple):
    label: str
    box: Four  # in its document's `layout`
    is_crowd: bool = False
    outline: bytes = b""  # from `outlines.py`
    is_extent: bool = False  # `box` holds the corners of its outline, whatever the layout


class Record(NamedTuple):
    """All that one file says of one image."""

    image: str  # its path or id, as stated; may be empty in a file for one image
    size: tuple[int, int]  # its height and width, as stated
    objects: list[Object]


@dataclass
class Document:
    """One annotation file.

    Args:
        path: the file.
        format: its name in messages, such as `COCO JSON`.
        layout: what the format says that a box's four numbers are; `auto` if it does not say.
        records: one for each image.
        is_for_one_image: that image is the one with the file's own name.
        is_relative: whether boxes are fractions of the image's sides; None if only values can say.
        names: the classes that it declares, which need not have boxes.
        is_prediction: it holds confidences, so it is read only when it is asked for.
    """

    path: str
    format: str
    layout: BoxFormat
    records: list[Record]
    is_for_one_image: bool = False
    is_relative: bool | None = False
    names: list[str] = field(default_factory=list)
    is_prediction: bool = False


def decoded(content: bytes, path: str) -> str:
    """UTF-8 or UTF-16, as tables are read."""
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeError as error:
        raise DataError(f"{path} is not UTF-8. Save it in that encoding.") from error


def four(values: Any) -> Four:
    """Raises a `ValueError` or a `TypeError`, to which the reader adds the place."""
    if isinstance(values, str) or len(values) != 4:
        raise ValueError("a box is not four numbers")
    a, b, c, d = map(float, values)
    if not abs(a) + abs(b) + abs(c) + abs(d) < _FARTHEST:
        raise ValueError("a box has a number that is not finite, or is huge")
    return a, b, c, d


def extent(points: Sequence[float]) -> Four:
    """The corners around x, y, x, y and so on."""
    if len(points) % 2 or not math.isfinite(sum(points)):
        raise ValueError("a polygon is not pairs of finite numbers")
    xs, ys = points[::2], points[1::2]
    return four([min(xs), min(ys), max(xs), max(ys)])


def around_rotated(corners: Four, degrees: float) -> Four:
    """The upright box around one that is rotated about its centre, as CVAT's are."""
    if not degrees:
        return corners
    left, top, right, bottom = corners
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    x, y, a, b = (left + right) / 2, (top + bottom) / 2, (right - left) / 2, (bottom - top) / 2
    dx, dy = a * cos + b * sin, a * sin + b * cos
    return four([x - dx, y - dy, x + dx, y + dy])


def stated_size(height: Any, width: Any) -> tuple[int, int]:
    """Tools write 0, or nothing, where they do not know it."""
    try:
        size = round(float(height)), round(float(width))
    except (TypeError, ValueError, OverflowError):
        return UNSTATED
    return size if 0 < min(size) <= max(size) < _FARTHEST else UNSTATED


def class_name(value: Any) -> str:
    if value is None or isinstance(value, list | dict) or not str(value).strip():
        raise ValueError("a box has no class")
    return composed(" ".join(str(value).replace("\0", "").split()))


def is_true(value: Any) -> bool:
    return str(value).strip().lower() in ("1", "1.0", "true", "yes")


def reason(error: Exception) -> str:
    """Of a failure to take a file's values apart, in words."""
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)[:200].rstrip(".")


# What a value of the wrong type or shape can raise.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
