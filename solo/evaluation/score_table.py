"""The outcome of `solo benchmark`: its scores as data, as a table and as figures."""

import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from solo import storage
from solo.eval.intervals import Interval
from solo.evaluation.metrics import Metric
from solo.evaluation.results import Shots, numbers_of
from solo.reports.figures import Series, line_chart
from solo.reports.paths import shortener
from solo.reports.tables import SUFFIXES, Cell, Column, Score, Table
from solo.serialization import write_json
from solo.terminal import printable

FORMAT_VERSION = 1


@dataclass(frozen=True)
class DataSummary:
    """What one column's scores rest on."""

    metric: Metric  # the task's headline
    guessing: float
    train_images: int
    val_images: int


@dataclass
class Row:
    model: str
    step: int | None  # of a checkpoint
    scores: dict[str, Interval] = field(default_factory=dict)  # by the data set's name


def figure_name(data: str) -> str:
    return f"figure-{re.sub(r'[^a-z0-9_]+', '-', data.lower())[:60].strip('-') or 'data'}.svg"


@dataclass
class Benchmark:
    """What `solo.benchmark` returns. `str()` of it is the command's table.

    Args:
        rows: each model or checkpoint, and then the baselines.
        data: each data set's metric and sizes, by its name.
        shots: the number of labels for each class, or "all".
        warnings: all that bear on the scores.
        folder: where the tables and the figures are.

    Example:
        interval = result.score("runs/dino", "plants", step=500)
        print(interval.value, interval.low, interval.high)
    """

    rows: list[Row]
    data: dict[str, DataSummary]
    shots: Shots
    warnings: list[str]
    folder: Path

    def score(self, model: str, data: str, step: int | None = None) -> Interval:
        """A model's `value` on that data set, with the `low` and `high` of its 95% interval."""
        return {(row.model, row.step): row.scores for row in self.rows}[model, step][data]

    @property
    def has_steps(self) -> bool:
        return any(row.step is not None for row in self.rows)

    def table(self) -> Table:
        columns = [Column("model"), *[Column("step")] * self.has_steps]
        notes = [f"Frozen features, with {self.shots} labels for each class (95% intervals)."]
        for name, data in self.data.items():
            metric = data.metric
            columns.append(Column(name, "highest", 1 if metric.is_percentage else 3))
            notes.append(
                f"{name}: {_title(metric)} on {data.val_images} images. Guessing gives "
                f"{metric.text(data.guessing)}."
            )
        rows: list[list[Cell]] = []
        for row in self.rows:
            scores = [Score(s.value, interval=(s.low, s.high)) for s in row.scores.values()]
            rows.append([row.model, *[row.step] * self.has_steps, *scores])
        notes += [f"Note: {text}" for text in map(shortener(self.warnings), self.warnings)]
        return Table(columns, rows, notes)

    def figure(self, data: str) -> str:
        """As SVG: the score by step, with level baselines, or else a point for each model."""
        steps = [row.step for row in self.rows if row.step is not None]
        lines: dict[str, list[tuple[float, ...]]] = {}
        for number, row in enumerate(self.rows, 1):
            score = row.scores[data]
            band = score.value, score.low, score.high
            if not steps:
                lines[f"{number}: {row.model}"] = [(number, *band)]
            elif row.step is None:
                lines[row.model] = [(min(steps), score.value), (max(steps), score.value)]
            else:
                lines.setdefault(row.model, []).append((row.step, *band))
        return line_chart(
            [Series(label, points) for label, points in lines.items()],
            "Step" if steps else "Model",
            f"{data}: {_title(self.data[data].metric)}",
            f"{self._answer(data)} With {self.shots} labels for each class, and 95% intervals.",
        )

    def _answer(self, data: str) -> str:
        best = max(self.rows, key=lambda row: row.scores[data].value)
        at = "" if best.step is None else f" at step {best.step:,}"
        metric, guessing = self.data[data].metric, self.data[data].guessing
        return (
            f"{best.model}{at} scores highest, with {metric.text(best.scores[data].value)}. "
            f"Guessing gives {metric.text(guessing)}."
        )

    def as_json(self) -> dict[str, Any]:
        results = [
            {"model": row.model, "step": row.step, "data": name} | numbers_of(score, "score")
            for row in self.rows
            for name, score in row.scores.items()
        ]
        data = {name: asdict(d) | {"metric": d.metric.name} for name, d in self.data.items()}
        return {"results": results, "data": data, "shots": self.shots, "warnings": self.warnings}

    def write(self, folder: Path) -> None:
        for suffix in SUFFIXES:
            self.table().write(folder / f"table{suffix}")
        for name in self.data:
            storage.write_text(folder / figure_name(name), self.figure(name))
        write_json(folder / "results.json", {"format_version": FORMAT_VERSION, **self.as_json()})

    def __str__(self) -> str:
        return f"{self.table().text()}\nTables and figures: {printable(str(self.folder))}"


def _title(metric: Metric) -> str:
    return f"{metric.title} in %" if metric.is_percentage else metric.title
