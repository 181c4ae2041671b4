"""Lines with bands, as an SVG file for a paper: plain shapes and text, and no script."""

import itertools
import math
import statistics
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

from solo.reports.charts import FEW_POINTS, labelled, padded
from solo.reports.paths import shortener
from solo.terminal import printable

# Okabe and Ito's colours for the colour-blind, without the yellow that white paper swallows.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("none", "7 3", "2 2", "7 2 2 2")  # for each further round of the colours
_FONT, _ROW, _MARGIN, _KEY = 12, 16, 8, 30  # _KEY: a legend's sample of a line, and its gap
_WIDTH, _HEIGHT = 400, 250  # of the area inside the axes
_LABEL_LENGTH = 64  # characters in a line of the legend
_MOST_POINTS = 600
_HUGE = 1e150  # beyond it, sums and differences could overflow

Point = tuple[float, ...]


@dataclass(frozen=True)
class Series:
    """A line. Its points are (x, y), or (x, y, low, high) for a band, in the order of x.

    A point with a value that is not finite leaves a gap.
    """

    label: str
    points: Sequence[Point]


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: float  # where `low` is drawn
    length: float

    def at(self, value: float) -> float:
        return round(self.start + self.length * (value - self.low) / (self.high - self.low), 2)


def line_chart(series: Sequence[Series], x_title: str, y_title: str, note: str = "") -> str:
    """The text of an SVG file, which grows to hold its labels.

    Args:
        series: the lines, in the order of the legend. One without points keeps its colour unused.
        x_title, y_title: what the axes measure.
        note: a sentence below the legend, such as what the bands mean.

    Example:
        >>> dino = Series("dino", [(0, 10.0, 9.5, 10.5), (100, 61.0, 59.0, 63.0)])
        >>> line_chart([dino], "Step", "kNN accuracy, %")[:4]
        '<svg'
    """
    shorten = shortener([x_title, y_title, note, *(each.label for each in series)])
    x_title, y_title, note = map(shorten, (x_title, y_title, note))
    lines = [list(_stretches(each.points)) for each in series]
    points = [point for line in lines for stretch in line for point in stretch] or [(0, 0, 0, 0)]
    xs, ys = [point[0] for point in points], [value for point in points for value in point[1:]]
    x_range, y_range = padded(min(xs), max(xs), 0.02), padded(min(ys), max(ys), 0.05)
    whole = all(float(point[0]).is_integer() for each in series for point in each.points)
    x_ticks, y_ticks = labelled(*x_range, whole), labelled(*y_range, False)
    if sum(_width(text) + _FONT for text in x_ticks.values()) > _WIDTH:
        x_ticks = dict(list(x_ticks.items())[::2])

    y_titles = _wrapped(y_title, _HEIGHT)
    left = _MARGIN + _ROW * len(y_titles) + max(map(_width, y_ticks.values())) + 12
    bottom = _MARGIN + _HEIGHT
    x, y = _Axis(*x_range, left, _WIDTH), _Axis(*y_range, bottom, -_HEIGHT)
    overhang = max((x.at(value) + _width(text) / 2 for value, text in x_ticks.items()), default=0)
    width = math.ceil(max(left + _WIDTH, overhang) + _MARGIN)

    parts = list(_axes(x, y, x_ticks, y_ticks))
    for number, title in enumerate(y_titles):
        parts.append(_text(title, _MARGIN + _FONT + _ROW * number, bottom - _HEIGHT / 2, turn=True))
    parts += [part for n, line in enumerate(lines) for part in _band(line, x, y, n)]
    parts += [part for n, line in reversed(list(enumerate(lines))) for part in _line(line, x, y, n)]
    base: float = bottom + _ROW + 5
    for title in _wrapped(x_title, _WIDTH):
        base += _ROW + 2
        parts.append(_text(title, left + _WIDTH / 2, base))
    labels = {n: shorten(each.label) for n, each in enumerate(series) if lines[n] and each.label}
    legend, base = _legend(labels, left, base + 6, _WIDTH)
    for sentence in _wrapped(note, _WIDTH):
        base += _ROW
        legend.append(_text(sentence, left, base, "start", fill="#555"))
    height = math.ceil(base + _MARGIN)
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="Helvetica, Arial, sans-serif" '
        f'font-size="{_FONT}" role="img">\n'
        f"<title>{escape(printable(f'{y_title} by {x_title}'))}</title>\n"
        f'<rect width="{width}" height="{height}" fill="#fff"/>'
    )
    return "\n".join([head, *parts, *legend, "</svg>\n"])


def _stretches(points: Sequence[Point]) -> Iterator[list[Point]]:
    """The parts between gaps, as (x, y, low, high). A long line has means of neighbours."""
    size = math.ceil(len(points) / _MOST_POINTS)
    banded = (point if point[2:] else (*point, point[1], point[1]) for point in points)
    for is_finite, group in itertools.groupby(banded, lambda p: all(abs(v) < _HUGE for v in p)):
        if is_finite:
            first, *rest = group
            inner, last = rest[:-1], rest[-1:]
            blocks = (zip(*inner[n : n + size], strict=True) for n in range(0, len(inner), size))
            yield [first, *(tuple(map(statistics.fmean, block)) for block in blocks), *last]


def _axes(
    x: _Axis, y: _Axis, x_ticks: dict[float, str], y_ticks: dict[float, str]
) -> Iterator[str]:
    left, bottom = x.at(x.low), y.at(y.low)
    grid = "".join(f"M{left} {y.at(value)}h{_WIDTH}" for value in y_ticks)
    marks = "".join(f"M{left} {y.at(value)}h-4" for value in y_ticks)
    marks += "".join(f"M{x.at(value)} {bottom}v4" for value in x_ticks)
    yield f'<path d="{grid}" stroke="#e3e3e3" stroke-width="0.8"/>'
    yield f'<path d="M{left} {_MARGIN}V{bottom}h{_WIDTH}{marks}" fill="none" stroke="#222"/>'
    yield from (_text(text, left - 7, y.at(value) + 4, "end") for value, text in y_ticks.items())
    yield from (_text(text, x.at(value), bottom + _ROW + 2) for value, text in x_ticks.items())


def _colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def _stroke(number: int) -> str:
    dashes = _DASHES[number // len(_COLOURS) % len(_DASHES)]
    return f'fill="none" stroke="{_colour(number)}" stroke-width="1.6" stroke-dasharray="{dashes}"'


def _band(line: list[list[Point]], x: _Axis, y: _Axis, number: int) -> Iterator[str]:
    """A point that stands alone gets an error bar."""
    for stretch in line:
        if any(low != high for _, _, low, high in stretch):
            outline = [(p[0], p[2]) for p in stretch] + [(p[0], p[3]) for p in stretch[::-1]]
            corners = " ".join(f"{x.at(across)},{y.at(up)}" for across, up in outline)
            paint = "fill" if stretch[1:] else 'stroke-width="5" stroke'
            yield f'<polygon points="{corners}" {paint}="{_colour(number)}" opacity="0.2"/>'


def _line(line: list[list[Point]], x: _Axis, y: _Axis, number: int) -> Iterator[str]:
    is_dotted = sum(map(len, line)) <= FEW_POINTS
    for stretch in line:
        places = [(x.at(point[0]), y.at(point[1])) for point in stretch]
        corners = " ".join(f"{across},{up}" for across, up in places)
        yield f'<polyline points="{corners}" {_stroke(number)} stroke-linejoin="round"/>'
        for across, up in places if is_dotted or not places[1:] else ():
            yield f'<circle cx="{across}" cy="{up}" r="2.6" fill="{_colour(number)}"/>'


def _legend(
    labels: dict[int, str], left: float, base: float, room: float
) -> tuple[list[str], float]:
    """In as many columns as fit below `base`. Also returns the baseline of its last row."""
    entries = [(number, _wrapped(label, room - _KEY)) for number, label in labels.items()]
    column = _KEY + max((_width(text) for _, texts in entries for text in texts), default=0) + _FONT
    across = max(int((room + _FONT) // column), 1)
    parts = []
    for start in range(0, len(entries), across):
        row = entries[start : start + across]
        for place, (number, texts) in enumerate(row):
            x = left + place * column
            parts.append(f'<path d="M{x:.1f} {base + _ROW - 4}h{_KEY - 6}" {_stroke(number)}/>')
            parts += [_text(t, x + _KEY, base + _ROW * n, "start") for n, t in enumerate(texts, 1)]
        base += _ROW * max(len(texts) for _, texts in row)
    return parts, base


def _width(text: str) -> float:
    """About the most that `text` takes in the usual sans-serif fonts."""

    def share(sign: str) -> float:
        if sign in " ,.:;'|!ijlft()[]/-r":
            return 0.42
        if sign in "MWmw@%" or not sign.isascii():
            return 1.05
        return 0.65 if sign.islower() or sign.isdigit() or sign == "_" else 0.85

    return _FONT * sum(map(share, text))


def _wrapped(text: str, room: float) -> list[str]:
    attempts = (textwrap.wrap(printable(text), length) for length in range(_LABEL_LENGTH, 0, -1))
    return next(lines for lines in attempts if all(_width(line) <= room for line in lines))


def _text(
    text: str, x: float, y: float, anchor: str = "middle", fill: str = "#000", turn: bool = False
) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}"' + f' transform="rotate(-90 {x:.1f} {y:.1f})"' * turn
    return f'<text {place} text-anchor="{anchor}" fill="{fill}">{escape(text)}</text>'
