"""The executor in the workers: one compiled pass from a decoded image to a finished view.

Between the resize and the store, a view is float32 planes (C, x, y) on a scale of 0 to 255. They
are transposed because both passes of the resize then run along rows, which the compiler turns into
vector instructions; colour and blur do not care.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy import float32 as f32

# Numba renews its cache only when this file changes, so touch it if anything below does.
from solo.data.augment.draws import (
    BRIGHTNESS,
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
    SIGMA,
    SLACK,
    SOLARIZE,
    TOP,
    TRANSPOSE,
    WIDTH,
)
from solo.data.augment.simd import TILE, transpose_tile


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
def _mix(source: Any, start: int, stride: int, weights: Any, target: Any) -> None:
    """target[j] = sum over k of weights[k] * source[start + k * stride + j]."""
    count, n = len(weights), len(target)
    done = 0
    if count >= 4:
        a, b, c, d = weights[0], weights[1], weights[2], weights[3]
        p, q = source[start:], source[start + stride :]
        r, s = source[start + 2 * stride :], source[start + 3 * stride :]
        for j in range(n):
            target[j] = a * f32(p[j]) + b * f32(q[j]) + c * f32(r[j]) + d * f32(s[j])
        done = 4
    else:
        target[:] = 0
    for k in range(done, count, 2):
        other = min(k + 1, count - 1)
        a, b = weights[k], weights[other] * f32(other - k)
        p, q = source[start + k * stride :], source[start + other * stride :]
        for j in range(n):
            target[j] += a * f32(p[j]) + b * f32(q[j])


@_compiled
def _whole_tiles(count: int) -> int:
    return (count + TILE - 1) // TILE * TILE


@_compiled
def _resize(image: Any, box: Any, gain: Any, slack: Any, planes: Any) -> None:
    height, width, channels = image.shape
    _, view_width, view_height = planes.shape
    rows, row_weights, _, _ = _bicubic_taps(box[0], box[2], view_height, height)
    columns, column_weights, left, right = _bicubic_taps(box[1], box[3], view_width, width)
    pixels, n = image.reshape(-1), (right - left) * channels
    # Both sides are padded to whole tiles. What is in the padding is moved, but never used.
    wide, tall = _whole_tiles(n), _whole_tiles(view_height)
    strip, turned = np.empty(TILE * wide, f32), np.empty(wide * tall, f32)
    lines = np.arange(TILE) * wide
    for top in range(0, view_height, TILE):
        for i in range(min(TILE, view_height - top)):
            start, line = (rows[top + i] * width + left) * channels, strip[i * wide : i * wide + n]
            _mix(pixels, start, width * channels, row_weights[top + i], line)
        for j in range(0, n, TILE):
            transpose_tile(strip, lines, j, turned, j * tall + top, tall)
    mixed = np.empty(channels * tall, f32)
    for x in range(view_width):
        _mix(turned, (columns[x] - left) * len(mixed), len(mixed), column_weights[x], mixed)
        for c in range(channels):
            for y in range(view_height):
                planes[c, x, y] = _clip(gain * mixed[np.uint64(c * tall + y)], slack)


@_compiled
def _luma(r: Any, g: Any, b: Any) -> Any:
    return f32(LUMA[0]) * r + f32(LUMA[1]) * g + f32(LUMA[2]) * b


@_compiled
def _blend(r: Any, g: Any, b: Any, factor: Any, to_luma: Any, constant: Any, slack: Any) -> None:
    for i in range(len(r)):
        rest = to_luma * _luma(r[i], g[i], b[i]) + constant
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
def _colour(planes: Any, row: Any) -> None:
    r, g, b = planes[0].reshape(-1), planes[1].reshape(-1), planes[2].reshape(-1)
    for slot in range(4):
        operation = int(row[ORDER + slot])
        factor = f32(row[operation])
        if operation == HUE:
            if factor != 0:
                _shift_hue(r, g, b, factor)
        elif factor != 1:
            to_luma, constant = f32(0), f32(0)
            if operation == CONTRAST:
                for i in range(len(r)):
                    constant += _luma(r[i], g[i], b[i])
                constant *= (f32(1) - factor) / f32(len(r))
            elif operation != BRIGHTNESS:
                to_luma = f32(1) - factor
            _blend(r, g, b, factor, to_luma, constant, f32(row[SLACK]))
    if row[GRAY]:
        _blend(r, g, b, f32(0), f32(1), f32(0), f32(row[SLACK]))


@_compiled
def _tone(values: Any, row: Any) -> None:
    """Brightness and contrast, which is all of colour that has a meaning for one band."""
    slack = f32(row[SLACK])
    for slot in range(4):
        operation = int(row[ORDER + slot])
        factor, constant = f32(row[operation]), f32(0)
        if operation <= CONTRAST and factor != 1:
            if operation == CONTRAST:
                for i in range(len(values)):
                    constant += values[i]
                constant *= (f32(1) - factor) / f32(len(values))
            for i in range(len(values)):
                values[i] = _clip(factor * values[i] + constant, slack)


@_compiled
def _blur(planes: Any, sigma: float) -> None:
    """A Gaussian cut at three sigmas, with reflected edges."""
    _, width, height = planes.shape
    radius = min(int(3 * sigma + 0.5), width - 1, height - 1)
    if radius == 0:
        return
    weights = np.empty(2 * radius + 1, f32)
    for k in range(len(weights)):
        weights[k] = math.exp(-0.5 * ((k - radius) / sigma) ** 2)
    total = weights.sum()
    for k in range(len(weights)):
        weights[k] /= total
    # Several lines go through `_mix` as one long one. What that mixes across their ends is unused.
    wide = height + 2 * radius
    lines = width + 2 * radius
    strip = np.zeros(TILE * wide + 2 * radius, f32)
    half_done = np.empty(lines * wide, f32)
    for c in range(len(planes)):
        for top in range(0, lines, TILE):
            count = min(TILE, lines - top)
            for i in range(count):
                x = width - 1 - abs(width - 1 - abs(top + i - radius))
                start = i * wide + radius
                for y in range(height):
                    strip[np.uint64(start + y)] = planes[c, np.uint64(x), y]
                for k in range(1, radius + 1):
                    strip[start - k] = strip[start + k]
                    strip[start + height - 1 + k] = strip[start + height - 1 - k]
            _mix(strip, 0, 1, weights, half_done[top * wide : (top + count) * wide])
        for top in range(0, width, TILE):
            count = min(TILE, width - top)
            _mix(half_done, top * wide, wide, weights, strip[: count * wide])
            for i in range(count):
                for y in range(height):
                    planes[c, np.uint64(top + i), y] = strip[np.uint64(i * wide + y)]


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
def _store(planes: Any, row: Any, out: Any) -> None:
    channels, width, height = planes.shape  # only square views are transposed
    if out.itemsize == 1 and not row[TRANSPOSE]:
        n, values = width * channels, planes.reshape(-1)
        wide = _whole_tiles(n)
        lines, strip = np.zeros(wide, np.int64), np.empty(TILE * wide, f32)
        for x in range(width):
            for c in range(channels):
                across = width - 1 - x if row[FLIP] else x
                lines[x * channels + c] = (c * width + across) * height
        for top in range(0, height, TILE):
            for j in range(0, n, TILE):
                transpose_tile(values, lines[j:], top, strip, j, wide)
            for y in range(top, min(top + TILE, height)):
                line = out[height - 1 - y if row[FLIP_DOWN] else y].reshape(-1)
                for j in range(n):
                    line[j] = np.int32(strip[np.uint64((y - top) * wide + j)] + f32(0.5))
        return
    half = f32(0.5 if out.itemsize == 1 else 0)
    for y in range(height):
        for x in range(width):
            down, across = (x, y) if row[TRANSPOSE] else (y, x)
            down = height - 1 - down if row[FLIP_DOWN] else down
            across = width - 1 - across if row[FLIP] else across
            for c in range(channels):
                out[y, x, c] = planes[c, across, down] + half


@_compiled
def render(image: Any, reduction: int, row: Any, crop_only: bool, out: Any, gain: float) -> None:
    """Write into `out` (h, w, C) the view of `image` (H, W, C) that `row` describes.

    `image` was decoded `reduction` times smaller than the size for which `row` was drawn.
    `gain` brings its values to the scale of 0 to 255.
    `crop_only` stops after the crop and the flips, and leaves the rest to the device.
    """
    height, width, channels = out.shape
    count = channels * width * height
    padded = np.empty(count + TILE, f32)  # `_store` reads on
    planes = padded[:count].reshape(channels, width, height)
    r = reduction
    box = row[TOP] / r, row[LEFT] / r, row[HEIGHT] / r, row[WIDTH] / r
    _resize(image, box, f32(gain), f32(row[SLACK]), planes)
    if not crop_only:
        if channels == 3:
            _colour(planes, row)
        else:
            for c in range(channels):
                _tone(planes[c].reshape(-1), row)
        _blur(planes, row[SIGMA])
        if row[SOLARIZE]:
            values = planes.reshape(-1)
            for i in range(len(values)):
                values[i] = min(values[i], f32(255) - values[i])
        if row[EQUALIZE]:
            for c in range(channels):
                _equalize(planes[c].reshape(-1))
    _store(planes, row, out)


@_compiled
def normalise(lines: Any, scale: Any, shift: Any, out: Any) -> None:
    """out = lines * scale + shift, for (N, L) lines, in one pass over the memory."""
    for i in range(len(lines)):
        line, target = lines[i], out[i]
        for j in range(len(line)):
            target[j] = f32(line[j]) * scale[j] + shift[j]
