"""The geometry of line charts, which the page draws as SVG."""

import math
import statistics
from dataclasses import dataclass

WIDTH, HEIGHT = 360, 200
TOP, BOTTOM = 10, 176
SIGN_WIDTH = 8.5  # the most that a digit of an axis takes, in the usual fonts
_MOST_POINTS = 240
FEW_POINTS = 12  # a line with no more is drawn with a dot at each

Curve = list[tuple[int, float]]


@dataclass
class Line:
    run: int
    points: list[tuple[float, float]]

    @property
    def dotted(self) -> bool:
        return len(self.points) <= FEW_POINTS


@dataclass
class Chart:
    title: str
    metric: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    left: float  # of the area inside the axes, which leaves room for their labels
    right: float


def chart(title: str, metric: str, curves: dict[int, Curve]) -> Chart:
    """From each run's curve, by the run's number."""
    thinned = {run: _thinned(curve) for run, curve in curves.items()}
    steps, values = zip(*(point for curve in thinned.values() for point in curve), strict=True)
    last = max(*steps, 1)
    low, high = padded(min(values), max(values), 0.05)
    across, up = labelled(0, last, True, 5.5), labelled(low, high, False, 5.5)
    widest = SIGN_WIDTH * max(map(len, across.values()))
    left, right = 10 + SIGN_WIDTH * max(3, *map(len, up.values())), WIDTH - 4 - widest / 2
    while across.keys() - {0} and (right - left) * sorted(across)[1] / last < widest + SIGN_WIDTH:
        across = dict(list(across.items())[::2])

    def x(step: float) -> float:
        return round(left + (right - left) * step / last, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - low) / (high - low), 1)

    lines = [Line(run, [(x(s), y(v)) for s, v in curve]) for run, curve in thinned.items()]
    x_ticks = [(x(step), text) for step, text in across.items()]
    y_ticks = [(y(value), text) for value, text in up.items()]
    return Chart(title, metric, lines, x_ticks, y_ticks, left, right)


def _thinned(curve: Curve) -> list[tuple[float, float]]:
    """Means of neighbouring points, so that a long run stays a small page."""
    size = math.ceil(len(curve) / _MOST_POINTS)
    parts = (curve[start : start + size] for start in range(0, len(curve), size))
    return [(part[-1][0], statistics.fmean(value for _, value in part)) for part in parts]


def padded(low: float, high: float, share: float) -> tuple[float, float]:
    """An axis's range: wider by `share` at each end, and never empty."""
    span = high - low if high - low > 1e-9 * abs(high) else abs(high)
    margin = share * span if span > 1e-300 else 1
    return low - margin, high + margin


def labelled(low: float, high: float, whole: bool, gaps: float = 7.5) -> dict[float, str]:
    """The ticks, with as many digits as tell them apart."""
    values = ticks(low, high, gaps)
    step, largest = values[1] - values[0], max(map(abs, values))
    power = math.floor(math.log10(step) + 1e-3)
    style = f"z,.{0 if whole else max(-power, 0)}f"
    if not 1e-4 < largest < 1e7:
        style = f".{math.floor(math.log10(largest) + 1e-9) - power}e"
    kept = [value for value in values if not whole or abs(value - round(value)) < 1e-9]
    return {value: format(value, style).replace("-", "−") if value else "0" for value in kept}


def ticks(low: float, high: float, gaps: float = 5.5) -> list[float]:
    """Round values in this range, which is at most `gaps` of their distances long."""
    power = 10 ** math.floor(math.log10((high - low) / gaps))
    step = next(n * power for n in (1, 2, 5, 10, 20) if (high - low) / (n * power) <= gaps)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
