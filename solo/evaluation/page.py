"""The results and the report of `solo evaluate`."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path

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
_LEFT, _RIGHT, _TOP, _BOTTOM = 90, 590, 12, 272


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
    short = _short_names(evaluation.models)
    evaluation = _renamed(evaluation, short)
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
        findings={short[model]: own for model, own in findings.items()},
        galleries=[replace(gallery, text=f"Of {evaluation.best}. {gallery.text}")]
        * bool(gallery.rows),
    )


def _short_names(models: list[str]) -> dict[str, str]:
    """For a page that is shared: without the folders that all absolute paths have in common."""
    paths = [model for model in models if os.path.isabs(model)]
    common = os.path.commonpath([Path(path).parent.parent for path in paths]) if paths else ""
    short = {model: os.path.relpath(model, common) if model in paths else model for model in models}
    return short if len(set(short.values())) == len(short) else {model: model for model in models}


def _renamed(evaluation: Evaluation, names: dict[str, str]) -> Evaluation:
    warnings = evaluation.warnings
    for old in sorted(names, key=len, reverse=True):
        warnings = [warning.replace(old, names[old]) for warning in warnings]
    return replace(
        evaluation,
        results=[replace(each, model=names[each.model]) for each in evaluation.results],
        differences=[
            replace(each, model=names[each.model], versus=names[each.versus])
            for each in evaluation.differences
        ],
        best=names[evaluation.best],
        predictors=[names[model] for model in evaluation.predictors],
        warnings=warnings,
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
        y_ticks=[(height(tick), f"{tick:.4g}") for tick in ticks],
    )
