"""A plot of accuracy against time, as SVG."""

import html
import math

_WIDTH, _HEIGHT = 680, 360
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 520, 16, 310
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")


def accuracy_against_time(curves: dict[str, list[tuple[float, float]]]) -> str:
    """From (seconds, accuracy) by label. A dashed line, `X defaults`, shares `fast/X`'s colour."""
    seconds, scores = zip(*(point for curve in curves.values() for point in curve), strict=True)
    first, last = math.log(min(seconds) / 1.5), math.log(max(seconds) * 1.5)
    low, high = 5 * math.floor(min(scores) / 5), 5 * math.floor(max(scores) / 5) + 5

    def x(time: float) -> int:
        return round(_LEFT + (_RIGHT - _LEFT) * (math.log(time) - first) / (last - first))

    def y(score: float) -> int:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (score - low) / (high - low))

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for score in range(low, high + 1, 5):
        parts.append(_line([(_LEFT, y(score)), (_RIGHT, y(score))], "#ddd"))
        parts.append(_text(_LEFT - 14, y(score) + 4, str(score)))
    for time in (step * 10**power for power in range(6) for step in (1, 2, 5)):
        if first < math.log(time) < last:
            parts.append(_line([(x(time), _TOP), (x(time), _BOTTOM)], "#ddd"))
            parts.append(_text(x(time), _BOTTOM + 18, f"{time:,}"))
    parts.append(_text((_LEFT + _RIGHT) // 2, _HEIGHT - 10, "Seconds of training"))
    parts.append(_text(-_BOTTOM // 2, 18, "kNN accuracy (%)", 'transform="rotate(-90)"'))

    methods = [label.removeprefix("fast/").removesuffix(" defaults") for label in curves]
    for number, (label, curve) in enumerate(curves.items()):
        colour = _COLOURS[list(dict.fromkeys(methods)).index(methods[number]) % len(_COLOURS)]
        dashed = label.endswith("defaults")
        fill = "white" if dashed else colour
        level = _TOP + 10 + 22 * number
        points = [(x(time), y(score)) for time, score in sorted(curve)]
        parts.append(_line(points, colour, dashed))
        parts.append(_line([(_RIGHT + 12, level), (_RIGHT + 44, level)], colour, dashed))
        for cx, cy in [*points, (_RIGHT + 28, level)]:
            parts.append(f'<circle cx="{cx}" cy="{cy}" r="4" stroke="{colour}" fill="{fill}"/>')
        parts.append(_text(_RIGHT + 50, level + 4, label, 'style="text-anchor: start"'))
    size = f'width="{_WIDTH}" height="{_HEIGHT}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>", ""])


def _line(points: list[tuple[int, int]], colour: str, dashed: bool = False) -> str:
    path = " ".join(f"{x},{y}" for x, y in points)
    dashes = ' stroke-dasharray="5 4"' if dashed else ""
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"{dashes}/>'


def _text(x: int, y: int, text: str, more: str = "") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="middle" {more}>{html.escape(text)}</text>'
