"""The outcome of `solo evaluate`: scores, paired differences and the verdict, as data and text."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from solo.eval.intervals import Interval, Outcome
from solo.evaluation.baselines import PIXELS, UNTRAINED
from solo.evaluation.metrics import Metric
from solo.terminal import command, printable

Shots = int | Literal["all"]
ALL: Literal["all"] = "all"
_BASELINES = {PIXELS: "raw pixels", UNTRAINED: "an untrained network"}


@dataclass(frozen=True)
class Result:
    model: str
    shots: Shots
    scores: dict[Metric, Interval]  # in the reported unit


@dataclass(frozen=True)
class Difference:
    """Of the headline metric: `model` less `versus`, on the same labels and images."""

    model: str
    versus: str
    shots: Shots
    interval: Interval
    outcome: Outcome


@dataclass
class Evaluation:
    """What `solo.evaluate` returns. `str()` of it is the command's table, and `as_json()` its JSON.

    Args:
        task: such as `classes` or `segmentation`.
        metric: the headline metric, by which models are compared.
        results: the scores of each model and baseline, at each number of labels.
        differences: those of each given model from every other model and baseline.
        best: the given model with the highest score at the most labels.
        train_images, val_images: how many were used.
        draws: how often each number of labels was drawn.
        warnings: all that bear on the scores.
        folder: where the report and `best/` are, if they were written.
        guessing: each metric for the best answer that does not look at the image.
        skipped_train_images, skipped_val_images: how many could not be read.
        unlabelled_images: how many of `unlabelled` were used, if that was given.
        data: how each side was read.
        inputs: what each model saw of an image.
        predictors: the models that were scored with their own heads, and so only at "all" labels.
        has_best_folder: false if `best` is a run of `solo linear`, which is not copied.

    Example:
        interval = evaluation.score(evaluation.best, shots=5)
        print(interval.value, interval.low, interval.high)
    """

    task: str
    metric: Metric
    results: list[Result]
    differences: list[Difference]
    best: str
    train_images: int
    val_images: int
    draws: int
    warnings: list[str] = field(default_factory=list)
    folder: Path | None = None
    guessing: dict[Metric, float] = field(default_factory=dict)
    skipped_train_images: int = 0
    skipped_val_images: int = 0
    data: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)
    unlabelled_images: int | None = None
    predictors: list[str] = field(default_factory=list)
    has_best_folder: bool = True

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(result.model for result in self.results))

    @property
    def shots(self) -> list[Shots]:
        found = dict.fromkeys(result.shots for result in self.results)
        return sorted(found, key=lambda shots: shots == ALL)

    @property
    def has_probes(self) -> bool:
        return self.models != self.predictors

    def is_scored(self, model: str, shots: Shots) -> bool:
        return shots == ALL or model not in self.predictors

    def score(self, model: str, shots: Shots = ALL, metric: Metric | None = None) -> Interval:
        """A model's or a baseline's `value`, with the `low` and `high` of its 95% interval."""
        [found] = [r for r in self.results if (r.model, r.shots) == (model, shots)]
        return found.scores[metric or self.metric]

    def as_json(self) -> dict[str, Any]:
        results = [
            {
                "model": result.model,
                "shots": result.shots,
                **numbers_of(result.scores[self.metric], "score"),
                "metrics": {m.name: numbers_of(i, "score") for m, i in result.scores.items()},
            }
            for result in self.results
        ]
        differences = [
            {"model": d.model, "versus": d.versus, "shots": d.shots, "verdict": d.outcome}
            | numbers_of(d.interval, "difference")
            for d in self.differences
        ]
        return {
            "task": self.task,
            "metric": self.metric.name,
            "results": results,
            "differences": differences,
            "best": self.best,
            "verdict": self.verdicts,
            "train_images": self.train_images,
            "val_images": self.val_images,
            "skipped_train_images": self.skipped_train_images,
            "skipped_val_images": self.skipped_val_images,
            "unlabelled_images": self.unlabelled_images,
            "guessing": {metric.name: round(v, 6) for metric, v in self.guessing.items()},
            "data": self.data,
            "inputs": self.inputs,
            "draws": self.draws,
            "predictors": self.predictors,
            "warnings": self.warnings,
        }

    @property
    def rivals(self) -> list[str]:
        """The models and baselines, and "guessing", than which `best` is not clearly better."""
        most = self.shots[-1]
        rivals = []
        for difference in self.differences:
            pair = [difference.model, difference.versus]
            if difference.shots == most and self.best in pair:
                winning = "better" if self.best == difference.model else "worse"
                pair.remove(self.best)
                if difference.outcome != winning:
                    rivals.append(pair[0])
        if not self.score(self.best, most).low > self.guessing[self.metric]:
            rivals.append("guessing")
        return rivals

    @property
    def headline(self) -> str:
        """The score of `best`, how sure that choice is, and what the baselines get."""
        most = self.shots[-1]
        standing = "the best" if self.differences else "better than guessing"
        if rivals := [_BASELINES.get(name, name) for name in self.rivals]:
            standing = f"not clearly better than {' or '.join(rivals)}"
        start = f"With {_labels([most])}, " if self.has_probes and self.shots != [ALL] else ""
        score = self.score(self.best, most)
        value, low, high = map(self._with_unit, (score.value, score.low, score.high))
        return (
            f"{start}{self.best} is {standing}: its {self.metric.title} is {value}. That compares "
            f"with {self.baselines}. Its 95% interval is {low} to {high}."
        )

    @property
    def baselines(self) -> str:
        """Their scores at the most labels, as a list in words."""
        each = [
            f"{self._with_unit(self.score(model, self.shots[-1]).value)} for {words}"
            for model, words in _BASELINES.items()
            if model in self.models
        ]
        return _listed([*each, f"{self._with_unit(self.guessing[self.metric])} for guessing"])

    def next_step(self, best_folder: str) -> str:
        """What to do with the outcome, with commands in backticks."""
        if {*_BASELINES, "guessing"} & {*self.rivals}:
            return "Check the labels with `solo check IMAGES`, add images, or try another model."
        more = " More validation images would tell the models apart." * bool(self.rivals)
        if self.task == "retrieval":
            return f"Use it on your images with `solo embed` and `solo search`.{more}"
        if self.folder and self.has_best_folder:
            predictor = best_folder
        elif self.best in self.predictors:
            predictor = self.best
        else:
            return f"Add `--out DIR` to keep it for `solo predict`, and to get a report.{more}"
        out = "masks" if self.task == "segmentation" else "predictions.csv"
        words = command(["solo", "predict", predictor, "IMAGES", "--out", out])
        return f"Apply it to new images with `{words}`.{more}"

    def _with_unit(self, value: float) -> str:
        return self.metric.text(value) + "%" * self.metric.is_percentage

    @property
    def trivial_baseline(self) -> str:
        """What an answer scores that does not look at the image."""
        each = [f"{m.title} {m.text(self.guessing[m])}" for m in self.results[0].scores]
        return f"Guessing without the images gives {', '.join(each)}."

    @property
    def propagation(self) -> list[str]:
        """A sentence, if the probes have used images without their labels."""
        if self.unlabelled_images is None:
            return []
        more = f", and to {self.unlabelled_images} unlabelled ones" * bool(self.unlabelled_images)
        return [f"Each draw's labels were propagated to the other training images{more}."]

    @property
    def on_seeds(self) -> list[str]:
        """A sentence, if some models were scored as they are."""
        if not self.predictors:
            return []
        return [
            "The intervals cover the choice of validation images, and not the seed: a predictor "
            "that is trained again scores a little differently."
        ]

    @property
    def verdicts(self) -> list[str]:
        """The first model beside each other, in a sentence for each."""
        first = self.models[0]
        sentences = []
        for other in self.models[1:]:
            by_outcome: dict[str, list[Difference]] = {}
            for difference in self.differences:
                if (difference.model, difference.versus) == (first, other):
                    by_outcome.setdefault(difference.outcome, []).append(difference)
            parts = [f"{outcome} {self._where(found)}" for outcome, found in by_outcome.items()]
            sentences.append(f"{first} beside {_BASELINES.get(other, other)}: {'; '.join(parts)}.")
        return sentences

    def _where(self, found: list[Difference]) -> str:
        if not self.has_probes:
            return f"({self.metric.title} {self.cell(found[0].interval, sign='+')})"
        gaps = _listed([self.metric.text(d.interval.value, "+") for d in found])
        unit = " points" * self.metric.is_percentage
        return f"with {_labels([d.shots for d in found])} ({self.metric.title} {gaps}{unit})"

    def cell(self, interval: Interval, metric: Metric | None = None, sign: str = "") -> str:
        value, low, high = (
            (metric or self.metric).text(number, sign)
            for number in (interval.value, interval.low, interval.high)
        )
        return f"{value} [{low}, {high}]"

    def _cells(self) -> list[list[str]]:
        """A column for each number of labels or, without probes, for each metric."""
        if not self.has_probes:
            header = ["Predictor", *(metric.title for metric in self.results[0].scores)]
            rows = ([r.model, *map(self.cell, r.scores.values(), r.scores)] for r in self.results)
            return [header, *rows]
        cells = [["Labels for each class", *map(str, self.shots)]]
        for model in self.models:
            own = {
                r.shots: self.cell(r.scores[self.metric]) for r in self.results if r.model == model
            }
            cells.append([model, *(own.get(shots, "") for shots in self.shots)])
        return cells

    def __str__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [
            self.headline,
            f"Task: {self.task}. {self.metric.title} on {self.val_images} images (95% intervals):",
            *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells),
            *self.propagation,
            self.trivial_baseline,
            *self.verdicts,
            *self.on_seeds,
            *(f"Note: {warning}" for warning in self.warnings),
        ]
        if self.folder:
            lines.append(f"Report: {self.folder / 'report.html'}")
        if self.folder and self.has_best_folder:
            lines.append(f"{self.best} with its head: {self.folder / 'best'}")
        lines.append(f"Next: {self.next_step(str((self.folder or Path()) / 'best'))}")
        return "\n".join(map(printable, lines))


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _labels(shots: list[Shots]) -> str:
    """Such as "1 and 5 labels for each class and with all labels"."""
    counts = [str(count) for count in shots if count != ALL]
    few = [f"{_listed(counts)} label{'s' * (counts != ['1'])} for each class"] if counts else []
    return " and with ".join(few + ["all labels"] * (ALL in shots))


def numbers_of(interval: Interval, name: str) -> dict[str, float | None]:
    values = {name: interval.value, "low": interval.low, "high": interval.high}
    return {key: round(value, 6) if math.isfinite(value) else None for key, value in values.items()}
