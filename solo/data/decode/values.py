"""What a scientific image's values mean: which are missing, and which are black and white."""

from typing import Final, Literal

import numpy as np

DETECT: Final = "detect"
NoData = float | Literal["detect"] | None  # as `data.nodata`

_USUAL_MARKS = (-9999, -32767, -32768, -99999)
_LARGEST_MEASUREMENT = 1e30  # GDAL marks gaps with float32's extremes, and netCDF with 9.97e36
_IGNORED_PERCENT = 0.1  # at each end of a range, so that a few hot pixels do not decide it
_NEARLY_FULL = 0.75  # of a bit depth, for values to be taken as having that depth


def full_scale(pixels: np.ndarray) -> int:
    """The value that stands for 1. Floats are taken as they are."""
    return 1 if pixels.dtype.kind == "f" else int(np.iinfo(pixels.dtype).max)


def missing(pixels: np.ndarray, mark: float | None) -> np.ndarray | None:
    """H×W×C booleans for the values that are no measurement, or None if there are none.

    `mark` is the value that the user or the file names for them.
    """
    if pixels.dtype.kind != "f":
        if mark is None:
            return None
        # A black band of a coloured pixel is a measurement, so all bands must hold the mark.
        gaps = np.broadcast_to((pixels == mark).all(axis=2, keepdims=True), pixels.shape)
        return gaps if gaps.any() else None
    gaps = ~(np.abs(pixels) < _LARGEST_MEASUREMENT)
    if mark is None:
        mark = _undeclared_mark(pixels[~gaps] if gaps.any() else pixels)
    if mark is not None and abs(mark) < _LARGEST_MEASUREMENT:
        gaps |= pixels == np.float32(mark)
    return gaps if gaps.any() else None


def _undeclared_mark(values: np.ndarray) -> float | None:
    """One of the usual marks, if it lies far below all other values."""
    lowest = float(values.min(initial=0))
    if lowest not in _USUAL_MARKS:
        return None
    others = values[values > lowest]
    stands_apart = not others.size or others.min() - lowest > np.ptp(others) / 2
    return lowest if stands_apart else None


def filled(pixels: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """A copy in which each gap holds the mean of its band's measurements in this image."""
    counts = (~gaps).sum(axis=(0, 1))
    sums = np.where(gaps, 0, pixels).sum(axis=(0, 1), dtype=np.float64)
    means = np.where(counts, sums / np.maximum(counts, 1), sums.sum() / counts.sum())
    means = means if pixels.dtype.kind == "f" else means.round()
    return np.where(gaps, means.astype(pixels.dtype), pixels)


def windowed(pixels: np.ndarray, low: float, high: float) -> np.ndarray:
    """As uint16, with `low` and below as black, and `high` and above as white."""
    levels = (pixels.astype(np.float32) - np.float32(low)) * np.float32(65535 / (high - low))
    return levels.clip(0, 65535, out=levels).round(out=levels).astype(np.uint16)


def range_of(values: np.ndarray) -> list[float] | None:
    """The range that makes a sample of uint16 or float32 values look like an 8-bit photograph.

    It is None if the type's own scale does that. The ends are round numbers, so that two samples
    of one collection mostly give the same range.
    """
    low, high = np.percentile(values, [_IGNORED_PERCENT, 100 - _IGNORED_PERCENT]).tolist()
    full = full_scale(values)
    is_float = values.dtype.kind == "f"
    own_scale = low >= -0.1 * full and (0.25 if is_float else 0.5) * full < high <= 1.25 * full
    if own_scale or low == high:
        return None
    if 0 <= low <= high / 2:
        low = 0
        for white in (2**bits - 1 for bits in range(8, 17)):
            if _NEARLY_FULL * white <= high <= white:
                return [0.0, float(white)]
    digits = 1 - int(np.floor(np.log10(high - low)))
    return [float(round(low, digits)), float(round(high, digits))]
