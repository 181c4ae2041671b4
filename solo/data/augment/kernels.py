"""The executor in the workers: one compiled pass from a decoded image to a finished view.

Between the resize and the store, a view is float32 planes (C, strips, x, TILE) on a scale of 0 to
255. A strip is TILE rows, and a vector is one column of it. Filtering along a row is then a sum of
whole vectors, and a strip's work stays in the cache. The planes are padded with black to whole
strips, and to whole groups of channels and of columns.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy import float32 as f32

# Numba renews its cache only when this file changes, so touch it if anything below does.
from solo.data.augment.draws import (
    CONTRAST,
    EQUALIZE,
    FLIP,
    FLIP_DOWN,
    GRAY,
    HEIGHT,
    HUE,
    LEFT,
    LUMA,
    ORDER,
    SATURATION,
    SIGMA,
    SLACK,
    SOLARIZE,
    TOP,
    TRANSPOSE,
    WIDTH,
)
from solo.data.augment.simd import GROUP, TILE, mix_group, transpose_tile

_BLOCK = GROUP * TILE
_CACHED_PIXELS = 1024  # so many go through all steps of the colour before the next


def _compiled(function: Callable[..., Any], **options: Any) -> Any:
    options |= {"nogil": True, "fastmath": True, "error_model": "numpy"}
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # there is no writable folder for the cache
        return numba.njit(function, **options)


@_compiled
def _clip(value: Any, slack: Any) -> Any:
    return min(max(value, -slack), f32(255) + slack)


@_compiled
def _bicubic_taps(start: float, extent: float, size: int, limit: int) -> Any:
    """For each output position, its first input position and its weights (Keys, a = -0.5).

    When shrinking, the filter widens with the scale, which is the antialiasing. It never reads
    outside the crop.
    """
    scale = extent / size
    stretch = max(scale, 1.0)
    low = min(int(start + 1e-6), limit - 1)
    high = max(min(math.ceil(start + extent - 1e-6), limit), low + 1)
    count = min(math.ceil(4 * stretch), high - low)
    firsts = np.empty(size, np.int64)
    weights = np.empty((size, count), f32)
    step = f32(1 / stretch)
    for i in range(size):
        centre = start + (i + 0.5) * scale
        first = min(max(math.floor(centre - 2 * stretch + 0.5), low), high - count)
        offset, total = f32(first + 0.5 - centre), f32(0)
        for k in range(count):
            d = min(abs((offset + f32(k)) * step), f32(2))
            near = (f32(1.5) * d - f32(2.5)) * d * d + f32(1)
            far = ((f32(-0.5) * d + f32(2.5)) * d - f32(4)) * d + f32(2)
            weights[i, k] = near if d < 1 else far
            total += weights[i, k]
        for k in range(count):
            weights[i, k] /= total
        firsts[i] = first
    return firsts, weights, low, high


@_compiled
def _padded(count: int, unit: int) -> int:
    return (count + unit - 1) // unit * unit


@_compiled
def _mix(source: Any, start: int, stride: int, weights: Any, target: Any) -> None:
    """target[j] = sum over k of weights[k] * source[start + k * stride + j], in whole blocks."""
    for j in range(0, len(target), _BLOCK):
        mix_group(source, start + j, stride, weights, 0, len(weights), target, j, TILE)


@_compiled
def _copy(source: Any, target: Any) -> None:
    """Numba's own assignment to a slice is slow, and slow to compile."""
    for j in range(len(source)):
        target[j] = source[j]


@_compiled
def _scale(values: Any, factor: Any, constant: Any, slack: Any) -> None:
    for i in range(len(values)):
        values[i] = _clip(factor * values[i] + constant, slack)


@_compiled
def _resize(image: Any, box: Any, gain: Any, slack: Any, view_height: int, view_width: int) -> Any:
    """The planes of the crop `box`."""
    height, width, channels = image.shape
    rows, row_weights, _, _ = _bicubic_taps(box[0], box[2], view_height, height)
    columns, column_weights, left, right = _bicubic_taps(box[1], box[3], view_width, width)
    row_taps, column_taps = row_weights.shape[1], column_weights.shape[1]
    pixels, n = image.reshape(-1), (right - left) * channels
    wide, strips = _padded(n, _BLOCK), _padded(view_height, TILE) // TILE
    planes = np.empty((_padded(channels, GROUP), strips, _padded(view_width, GROUP), TILE), f32)
    values, plane_size, strip_size = planes.reshape(-1), planes[0].size, planes[0, 0].size
    # Each row of the image becomes float32 once, in the place of one that is no longer needed.
    ring, ring_weights, converted = np.zeros(row_taps * wide, f32), np.empty(row_taps, f32), 0
    strip, turned = np.empty(TILE * wide, f32), np.zeros(TILE * wide + _BLOCK, f32)
    lines = np.arange(TILE) * wide
    for top in range(0, view_height, TILE):
        for i in range(TILE):
            line = strip[i * wide : (i + 1) * wide]
            if top + i >= view_height:
                line[:] = 0
                continue
            first = rows[top + i]
            slot = first % row_taps
            for k in range(row_taps):
                ring_weights[slot] = row_weights[top + i, k]
                if first + k >= converted:
                    start = ((first + k) * width + left) * channels
                    _copy(pixels[start : start + n], ring[slot * wide :])
                slot = slot + 1 if slot + 1 < row_taps else 0
            converted = first + row_taps
            _mix(ring, 0, wide, ring_weights, line)
        for j in range(0, n, TILE):
            transpose_tile(strip, lines, 0, j, turned, j * TILE, TILE)
        place, stride = top // TILE * strip_size, channels * TILE
        for c in range(0, channels, GROUP):
            for x in range(view_width):
                start = ((columns[x] - left) * channels + c) * TILE
                tap, to = x * column_taps, c * plane_size + place + x * TILE
                mix_group(
                    turned, start, stride, column_weights, tap, column_taps, values, to, plane_size
                )
        for c in range(channels):
            line = values[c * plane_size + place : c * plane_size + place + strip_size]
            line[view_width * TILE :] = 0
            _scale(line, gain, f32(0), slack)
    return planes[:channels]


@_compiled
def _luma(r: Any, g: Any, b: Any) -> Any:
    return f32(LUMA[0]) * r + f32(LUMA[1]) * g + f32(LUMA[2]) * b


@_compiled
def _saturate(r: Any, g: Any, b: Any, factor: Any, slack: Any) -> None:
    for i in range(len(r)):
        rest = (f32(1) - factor) * _luma(r[i], g[i], b[i])
        r[i] = _clip(factor * r[i] + rest, slack)
        g[i] = _clip(factor * g[i] + rest, slack)
        b[i] = _clip(factor * b[i] + rest, slack)


@_compiled
def _fall(sextant: Any) -> Any:
    """How far below the brightest channel another lies, as a share of the chroma."""
    sextant -= f32(6) * np.floor(sextant * f32(1 / 6))
    return min(max(min(sextant, f32(4) - sextant), f32(0)), f32(1))


@_compiled
def _shift_hue(r: Any, g: Any, b: Any, shift: Any) -> None:
    for i in range(len(r)):
        red, green, blue = r[i], g[i], b[i]
        value = max(red, max(green, blue))
        chroma = value - min(red, min(green, blue))
        lead = green - blue if red == value else blue - red if green == value else red - green
        base = f32(0) if red == value else f32(2) if green == value else f32(4)
        hue = base + lead / max(chroma, f32(1e-6)) + f32(6) * shift
        r[i] = value - chroma * _fall(hue + f32(5))
        g[i] = value - chroma * _fall(hue + f32(3))
        b[i] = value - chroma * _fall(hue + f32(1))


@_compiled
def _jitter(r: Any, g: Any, b: Any, row: Any, operation: int, mean: Any) -> None:
    factor, slack = f32(row[operation]), f32(row[SLACK])
    if factor == (0 if operation == HUE else 1):
        return
    if operation == HUE:
        _shift_hue(r, g, b, factor)
    elif operation == SATURATION:
        _saturate(r, g, b, factor, slack)
    else:
        constant = (f32(1) - factor) * mean if operation == CONTRAST else f32(0)
        for values in (r, g, b):
            _scale(values, factor, constant, slack)


@_compiled
def _colour(planes: Any, pixels: int, row: Any) -> None:
    """In two passes, since contrast needs the mean of what the steps before it have made."""
    red, green, blue = planes[0].reshape(-1), planes[1].reshape(-1), planes[2].reshape(-1)
    contrast = 0
    while row[ORDER + contrast] != CONTRAST and contrast < 3:
        contrast += 1
    mean = f32(0)
    for is_first in (True, False):
        total = f32(0)
        for start in range(0, len(red), _CACHED_PIXELS):
            part = slice(start, start + _CACHED_PIXELS)
            r, g, b = red[part], green[part], blue[part]
            for slot in range(0 if is_first else contrast, contrast if is_first else 4):
                _jitter(r, g, b, row, int(row[ORDER + slot]), mean)
            if is_first and row[CONTRAST] != 1:
                for i in range(len(r)):
                    total += _luma(r[i], g[i], b[i])
            if not is_first and row[GRAY]:
                _saturate(r, g, b, f32(0), f32(row[SLACK]))
        mean = total / f32(pixels)


@_compiled
def _tone(values: Any, pixels: int, row: Any) -> None:
    """Brightness and contrast, which is all of colour that has a meaning for one band."""
    slack = f32(row[SLACK])
    for slot in range(4):
        operation = int(row[ORDER + slot])
        factor, constant = f32(row[operation]), f32(0)
        if operation <= CONTRAST and factor != 1:
            if operation == CONTRAST:
                for i in range(len(values)):
                    constant += values[i]
                constant *= (f32(1) - factor) / f32(pixels)
            _scale(values, factor, constant, slack)


@_compiled
def _gaussian(sigma: float, most: int) -> Any:
    """Its weights, cut at three sigmas or at a radius of `most`."""
    radius = min(int(3 * sigma + 0.5), most)
    weights = np.ones(2 * radius + 1, f32)
    if radius:
        for k in range(len(weights)):
            weights[k] = math.exp(-0.5 * ((k - radius) / sigma) ** 2)
        total = weights.sum()
        for k in range(len(weights)):
            weights[k] /= total
    return weights


@_compiled
def _reflect(values: Any, count: int, radius: int, size: int) -> None:
    """Fill the `radius` items on each side of the `count` in the middle, of `size` values each."""
    for k in range(1, radius + 1):
        for edge, outwards in ((radius, -k), (radius + count - 1, k)):
            start = (edge - outwards) * size
            _copy(values[start : start + size], values[(edge + outwards) * size :])


@_compiled
def _blur_across(planes: Any, width: int, weights: Any) -> None:
    radius, size = len(weights) // 2, planes[0, 0].size
    values, extended = planes.reshape(-1), np.zeros(size + 2 * radius * TILE, f32)
    for start in range(0, len(values), size):
        strip = values[start : start + size]
        _copy(strip, extended[radius * TILE :])
        _reflect(extended, width, radius, TILE)
        _mix(extended, 0, TILE, weights, strip)


@_compiled
def _solarised(value: Any, solarise: bool) -> Any:
    return min(value, f32(255) - value) if solarise else value


@_compiled
def _store(planes: Any, row: Any, weights: Any, solarise: bool, out: Any) -> None:
    """Turn the planes into rows of pixels, and finish them: flips, the blur down, solarising."""
    height, width, channels = out.shape
    n, radius = width * channels, len(weights) // 2
    values, plane_size, strip_size = planes.reshape(-1), planes[0].size, planes[0, 0].size
    wide = _padded(n, _BLOCK)
    order = np.zeros(wide, np.int64)
    for x in range(width):
        for c in range(channels):
            order[x * channels + c] = c * plane_size + (width - 1 - x if row[FLIP] else x) * TILE
    # Without a blur, each strip is written out at once, and the next takes its place.
    kept = _padded(height, TILE) if radius else TILE
    rows, blurred = np.empty((kept + 2 * radius) * wide, f32), np.empty(wide, f32)
    for top in range(0, height, kept):
        for i in range(0, kept, TILE):
            strip = (top + i) // TILE * strip_size
            for j in range(0, wide, TILE):
                transpose_tile(values, order, j, strip, rows, (radius + i) * wide + j, wide)
        _reflect(rows, height, radius, wide)
        for y in range(top, min(top + kept, height)):
            line = blurred if radius else rows[(y - top) * wide :]
            if radius:
                _mix(rows, y * wide, wide, weights, line)
            target = out[height - 1 - y if row[FLIP_DOWN] else y].reshape(-1)
            if out.itemsize == 1:
                for j in range(n):
                    target[j] = np.int32(_solarised(line[j], solarise) + f32(0.5))
            else:
                for j in range(n):
                    target[j] = _solarised(line[j], solarise)


@_compiled
def _equalize(values: Any) -> None:
    """Flatten the histogram of one channel, as Pillow does."""
    counts = np.zeros(256, np.int64)
    brightest = 0
    for i in range(len(values)):
        level = int(values[i] + f32(0.5))
        counts[level] += 1
        brightest = max(brightest, level)
    step = (len(values) - counts[brightest]) // 255
    if step == 0:
        return
    below = step // 2
    for level in range(256):
        below, counts[level] = below + counts[level], min(below // step, 255)
    for i in range(len(values)):
        values[i] = counts[int(values[i] + f32(0.5))]


@_compiled
def _transpose(square: Any) -> None:
    for y in range(len(square)):
        for x in range(y):
            for c in range(square.shape[2]):
                square[y, x, c], square[x, y, c] = square[x, y, c], square[y, x, c]


@_compiled
def render(image: Any, reduction: int, row: Any, crop_only: bool, out: Any, gain: float) -> None:
    """Write into `out` (h, w, C) the view of `image` (H, W, C) that `row` describes.

    `image` was decoded `reduction` times smaller than the size for which `row` was drawn.
    `gain` brings its values to the scale of 0 to 255.
    `crop_only` stops after the crop and the flips, and leaves the rest to the device.
    """
    height, width, channels = out.shape
    r = reduction
    box = row[TOP] / r, row[LEFT] / r, row[HEIGHT] / r, row[WIDTH] / r
    planes = _resize(image, box, f32(gain), f32(row[SLACK]), height, width)
    if not crop_only:
        if channels == 3:
            _colour(planes, height * width, row)
        else:
            for c in range(channels):
                _tone(planes[c].reshape(-1), height * width, row)
    weights = _gaussian(0.0 if crop_only else row[SIGMA], min(height, width) - 1)
    if len(weights) > 1:
        _blur_across(planes, width, weights)
    _store(planes, row, weights, not crop_only and row[SOLARIZE] != 0, out)
    if not crop_only and row[EQUALIZE]:
        for c in range(channels):
            _equalize(out.reshape(-1)[c::channels])
    if row[TRANSPOSE]:  # only square views are
        _transpose(out)


@_compiled
def normalise(lines: Any, scale: Any, shift: Any, out: Any) -> None:
    """out = lines * scale + shift, for (N, L) lines, in one pass over the memory."""
    for i in range(len(lines)):
        line, target = lines[i], out[i]
        for j in range(len(line)):
            target[j] = f32(line[j]) * scale[j] + shift[j]
