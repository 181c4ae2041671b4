"""The results and the report of `solo evaluate`."""

import math
from dataclasses import dataclass, replace

import numpy as np

from solo import run_files
from solo.eval.findings import Findings
from solo.evaluation.results import Difference, Evaluation, Shots
from solo.outputs import Output
from solo.reports.galleries import Gallery
from solo.reports.rendering import write_page
from solo.serialization import write_json

RESULTS = "results.json"
# Of the curve's plot.
_LEFT, _RIGHT, _TOP, _BOTTOM = 110, 440, 12, 232


@dataclass
class _Curve:
    lines: list[list[tuple[float, float, float, float]]]  # x, and y of the score, its low and high
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def write(
    output: Output, evaluation: Evaluation, findings: dict[str, Findings], gallery: Gallery
) -> None:
    """`findings` are by model, with all labels. The first are the best's, as `gallery` is."""
    evaluation.folder = output.path
    write_json(output.draft / RESULTS, {"format_version": 1, **evaluation.as_json()})
    differences: dict[tuple[str, str], dict[Shots, Difference]] = {}
    for each in evaluation.differences:
        differences.setdefault((each.model, each.versus), {})[each.shots] = each
    write_page(
        output.draft / run_files.REPORT,
        "evaluation.html",
        title=f"Evaluation: {evaluation.task}",
        evaluation=evaluation,
        metrics=list(evaluation.results[0].scores),
        curve=_curve(evaluation) if evaluation.has_probes else None,
        differences=differences,
        findings=findings,
        galleries=[replace(gallery, text=f"Of {evaluation.best}. {gallery.text}")]
        * bool(gallery.rows),
    )


def _curve(evaluation: Evaluation) -> _Curve:
    """A predictor has only the last point."""
    scores = [
        [evaluation.score(m, shots) for shots in evaluation.shots if evaluation.is_scored(m, shots)]
        for m in evaluation.models
    ]
    ends = [v for row in scores for s in row for v in (s.value, s.low, s.high) if math.isfinite(v)]
    bottom = max(min(ends), -1.0)  # R² has no lower bound
    top = max(*ends, bottom + 1e-3)
    step = 10 ** math.floor(math.log10(top - bottom))
    step /= 5 if top - bottom < 2 * step else 2 if top - bottom < 4 * step else 1
    ticks = np.arange(math.floor(bottom / step), math.ceil(top / step) + 1) * step

    def height(value: float) -> float:
        return round(float(np.interp(value, ticks[[0, -1]], [_BOTTOM, _TOP])), 1)

    count = len(evaluation.shots)
    places = np.linspace(_LEFT, _RIGHT, count) if count > 1 else np.array([(_LEFT + _RIGHT) / 2])
    lines = []
    for number, row in enumerate(scores):
        shift = 6 * (number - (len(scores) - 1) / 2)  # so that intervals do not hide each other
        points = zip((places[-len(row) :] + shift).round(1).tolist(), row, strict=True)
        lines.append([(x, height(s.value), height(s.low), height(s.high)) for x, s in points])
    return _Curve(
        lines,
        x_ticks=list(zip(places.round(1).tolist(), map(str, evaluation.shots), strict=True)),
        y_ticks=[
            (height(tick), f"{tick:z.{max(-math.floor(math.log10(step)), 0)}f}") for tick in ticks
        ],
    )
