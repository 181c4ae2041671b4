"""What a box's four numbers are, decided once from all boxes of a kind."""

from typing import NamedTuple

import numpy as np

from solo.config.blocks.data import BoxFormat
from solo.data.boxes.documents import Document
from solo.data.boxes.frames import SLACK
from solo.data.boxes.tables import TABLE
from solo.data.boxes.yolo import YOLO
from solo.data.sources.options import option
from solo.errors import ConfigError, DataError

_MEANINGS: dict[BoxFormat, str] = {
    "xyxy": "two corners",
    "xywh": "a corner and a size",
    "cxcywh": "the centre and a size",
}
_LARGEST_FRACTION = 2
_RELATIVE_SLACK = 0.005
_FEW = 3


class Numbers(NamedTuple):
    """Boxes as they are written."""

    values: np.ndarray  # (M, 4)
    is_extent: np.ndarray  # (M,) these are corners in any layout


def are_fractions(numbers: Numbers, document: Document, stated: BoxFormat, where: str) -> bool:
    """Whether the boxes are in fractions of the image's sides, and not in pixels."""
    is_large = np.abs(numbers.values).max(1) > _LARGEST_FRACTION
    if document.is_relative is not None:
        if document.is_relative or is_large.any() or len(is_large) < _FEW:
            return document.is_relative
        return True
    if document.format == YOLO and is_large.any() and (stated == "auto" or not is_large.all()):
        remedy = f", or, if all are in pixels, set {option('box_format')} to {_choices()}"
        raise ConfigError(
            f"{where}: {is_large.sum():,} of {len(is_large):,} boxes have numbers such as "
            f"{np.abs(numbers.values).max():g}, but YOLO's go from 0 to 1. Divide them by the "
            f"image's width and height{remedy}."
        )
    return not is_large.any()


def as_corners(numbers: Numbers, layout: BoxFormat) -> np.ndarray:
    first, second = numbers.values[:, :2], numbers.values[:, 2:]
    if layout == "xyxy":
        return numbers.values
    starts = first - second / 2 if layout == "cxcywh" else first
    corners = np.concatenate([starts, starts + second], axis=1)
    return np.where(numbers.is_extent[:, None], numbers.values, corners)


def choose_layout(
    numbers: Numbers,
    sides: list[np.ndarray],
    document: Document,
    stated: BoxFormat,
    is_relative: bool,
    where: str,
) -> BoxFormat:
    """The one that is stated, or the format's own unless the numbers speak against it.

    `sides` are one or two (M, 2) widths and heights that each box's image may have.
    """
    if stated != "auto" or numbers.is_extent.all():
        return stated if stated != "auto" else "xyxy"
    slack = _RELATIVE_SLACK if is_relative else SLACK
    misfits = {
        layout: min(_misfits(as_corners(numbers, layout), each, slack) for each in sides)
        for layout in _MEANINGS
    }
    count = len(numbers.values)
    own = document.layout
    is_usual = document.format in (TABLE, YOLO) or not is_relative
    if not is_relative and document.format == TABLE:
        _refuse_percent(numbers, sides[0], where)
    if own == "auto" or not is_usual:
        best, second, _ = sorted(misfits, key=misfits.__getitem__)
        is_clear = misfits[second] >= max(_FEW, 0.05 * count, 10 * misfits[best])
        if document.format == TABLE and is_clear and misfits[best] <= 0.02 * count:
            return best
        raise ConfigError(
            f"{where}: the format of boxes such as {_example(numbers)} is in doubt. Set "
            f"{option('box_format')} to {_choices()}."
        )
    for rival in _MEANINGS:
        # It takes no luck for corners to be in order, and much for sizes to exceed their corner.
        least = 1 if rival == "xyxy" else _FEW if own == "xyxy" else 2 * _FEW
        if misfits[own] >= max(least, 0.05 * count) and misfits[rival] <= 0.02 * misfits[own]:
            raise ConfigError(
                f"{where}: as {own} ({_MEANINGS[own]}), {misfits[own]:,} of {count:,} boxes do not "
                f"fit in their images, but as {rival} ({_MEANINGS[rival]}) they do. Set "
                f"{option('box_format')} to the one that is right."
            )
    return own


def _misfits(corners: np.ndarray, sides: np.ndarray, slack: float) -> int:
    is_outside = (corners[:, :2] < -slack) | (corners[:, 2:] > sides + slack)
    return int((is_outside | (corners[:, 2:] < corners[:, :2])).any(1).sum())


def _refuse_percent(numbers: Numbers, sides: np.ndarray, where: str) -> None:
    values = numbers.values
    is_small = 50 < values.max() <= 100.5 and np.median(sides.min(1)) >= 200
    if is_small and len(values) >= 10 and (values % 1).any():
        raise ConfigError(
            f"{where}: no box has a number over 100, so they may be in percent. If so, end their "
            f"headers with _percent. If not, set {option('box_format')} to {_choices()}."
        )


def refuse_many_astray(is_backward: np.ndarray, inside: np.ndarray, where: str) -> None:
    """A few boxes are drawn backwards or off the image. `inside` is each one's share in it."""
    count = len(inside)
    problems = (
        (is_backward, 0.25, "end before they start"),
        (inside == 0, 0.1, "lie outside their images"),
        (inside < 0.5, 0.5, "lie mostly outside their images"),
    )
    for is_astray, most, what in problems:
        if is_astray.sum() >= _FEW and is_astray.mean() > most:
            raise DataError(
                f"{where}: {is_astray.sum():,} of {count:,} boxes {what}. If the images were "
                "resized or cut after they were annotated, use the originals. If the numbers mean "
                f"something else, set {option('box_format')} to {_choices()}."
            )


def _choices() -> str:
    first, second, third = (f"{layout} ({meaning})" for layout, meaning in _MEANINGS.items())
    return f"{first}, {second} or {third}"


def _example(numbers: Numbers) -> str:
    return "[" + ", ".join(f"{value:g}" for value in numbers.values[0]) + "]"
