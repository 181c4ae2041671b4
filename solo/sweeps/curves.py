"""A sweep's figures: for each metric, each setting's mean over its seeds, with a band."""

import contextlib
import math
import re
from collections.abc import Iterator

import numpy as np

from solo import run_files
from solo.config.dump import digest
from solo.reports.figures import Point, Series, line_chart
from solo.sweeps import metrics
from solo.sweeps.settings import FINISHED, Result, Setting

_MOST_LINES = 14  # two rounds of the colours

Curve = dict[int, float]  # by step; NaN for a value that is not finite


def figures(settings: list[Setting]) -> Iterator[tuple[str, str]]:
    """The name and the text of each SVG file. `settings` has the best first."""
    drawn = settings[:_MOST_LINES]
    # A seed that has not finished would cut the mean short, so it counts only if none has.
    logs = [[(seed, _curves(seed)) for seed in s.finished or s.seeds] for s in drawn]
    names = dict.fromkeys(name for seeds in logs for _, curves in seeds for name in curves)
    own = metrics.own_scores(run.summary for setting in settings for run in setting.finished)
    for name in filter(metrics.is_drawn, names):
        series = []
        notes: list[str] = []
        for setting, seeds in zip(drawn, logs, strict=True):
            found = [(seed, curves[name]) for seed, curves in seeds if name in curves]
            label = _label(setting, [seed for seed, _ in found])
            series.append(Series(label, over_seeds([curve for _, curve in found])))
            if found[1:] and not notes:
                notes.append("Bands: ± one standard deviation over seeds.")
        if len(drawn) < len(settings):
            notes.append(f"The table's first {len(drawn)} of {len(settings)} rows.")
        yield (
            _file_name(name),
            line_chart(series, "Step", metrics.title(name, own), " ".join(notes)),
        )


def over_seeds(curves: list[Curve]) -> list[Point]:
    """(step, mean, mean - deviation, mean + deviation), over the steps that all curves span.

    Where only some have logged a step, the others are interpolated. So each point has all seeds.
    """
    if not curves[1:]:
        return [point for curve in curves for point in sorted(curve.items())]
    first, last = max(map(min, curves)), min(map(max, curves))
    steps = sorted({step for curve in curves for step in curve if first <= step <= last})
    with np.errstate(all="ignore"):
        values = np.array([np.interp(steps, *np.array(sorted(c.items())).T) for c in curves])
        mean, deviation = values.mean(0), values.std(0, ddof=1)
        columns = (mean.tolist(), (mean - deviation).tolist(), (mean + deviation).tolist())
    return list(zip(steps, *columns, strict=True))


def _curves(result: Result) -> dict[str, Curve]:
    curves: dict[str, Curve] = {}
    for row in run_files.read_rows(result.folder / run_files.METRICS)[1]:
        for name, text in row.items():
            with contextlib.suppress(TypeError, ValueError):  # an empty cell
                value = float(text)
                value = value if math.isfinite(value) else math.nan
                curves.setdefault(name, {})[int(row["step"])] = value
    before = result.metrics.get("initial_val_knn_acc1")
    if before is not None and "val_knn_acc1" in curves and not result.point.cfg.fork_from:
        curves["val_knn_acc1"].setdefault(0, before)
    return curves


def _label(setting: Setting, used: list[Result]) -> str:
    count, total = len(used), len(setting.seeds)
    words = [f"{count} seeds" if count == total else f"{count} of {total} seeds"] * (total > 1)
    words += sorted({seed.status for seed in used} - {FINISHED})
    words += ["collapsed"] * any(seed.has_collapsed for seed in used)
    return f"{setting.label} ({', '.join(words)})" if words else setting.label


def _file_name(metric: str) -> str:
    """A user's callback may log any name, such as `train/gap`."""
    plain = re.sub(r"[^\w.-]+", "-", metric, flags=re.ASCII).strip(".-")[:100]
    return f"{plain}.svg" if plain == metric else f"{plain or 'metric'}-{digest(metric)[:6]}.svg"
