"""From a predictor's answers, image by image, to a run's scores and its summary."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from solo.data.groups import with_likely_groups
from solo.data.sources.base import Source, Subset
from solo.eval.findings import Mistake, finite, hardest, marks, scores_in_words
from solo.eval.intervals import Estimate, Jackknife
from solo.evaluation.metrics import Metric
from solo.evaluation.scoring.boxes import BoxSheet
from solo.evaluation.scoring.masks import MaskSheet
from solo.evaluation.scoring.sheet import ScoreSheet, without_intervals
from solo.evaluation.scoring.whole_image import ClassSheet, LabelSheet, NumberSheet
from solo.serialization import write_csv
from solo.terminal import printable

_SHEETS: dict[str, type[ScoreSheet]] = {
    "classes": ClassSheet,
    "multilabel": LabelSheet,
    "regression": NumberSheet,
    "segmentation": MaskSheet,
    "detection": BoxSheet,
}


class Scorer:
    """The truth of one task's validation images.

    Args:
        task: classes, multilabel, regression, segmentation or detection.
        val: every image has a target, which is numbered as `names` are. Masks are `ClassMasks`.
        names: of the predictor's outputs.
    """

    def __init__(self, task: str, val: Source, names: list[str]) -> None:
        self.task, self.val, self.names = task, val, names

    def outcome(self, index: int, answer: Any) -> Any:
        """What the scores need of one image's answer. It is small, and is sent between ranks.

        Args:
            answer: (K,) float logits or numbers, an H×W array of classes, or `Detections`.
        """
        return _SHEETS[self.task].outcome(self.val, index, answer)

    def sheet(self, outcomes: dict[int, Any]) -> ScoreSheet:
        """Of the images that have an outcome, in the order of their positions."""
        rows = sorted(outcomes)
        scored = Subset(self.val, np.array(rows))
        return _SHEETS[self.task].of(scored, self.names, [outcomes[row] for row in rows])

    def metrics(self, outcomes: dict[int, Any]) -> dict[str, float]:
        """The row of a run's validation, from the outcomes of the readable images, by position."""
        sheet = self.sheet(outcomes)
        scores = sheet.scores(without_intervals(len(outcomes)))
        row = {key: _in_a_run(metric, scores[metric][0]) for metric, key in sheet.keys.items()}
        return row | sheet.losses()

    def findings(self, outcomes: dict[int, Any]) -> dict[str, Any]:
        """Entries for summary.json, as plain values. For boxes, `threshold` is among them."""
        rows = sorted(outcomes)
        sheet = self.sheet(outcomes)
        jackknife = Jackknife(with_likely_groups(self.val).group_numbers()[rows])
        scores, guesses = sheet.scores(jackknife), sheet.guessing()
        entries: dict[str, Any] = {"headline": next(iter(sheet.keys.values())), "guessing": {}}
        for metric, key in sheet.keys.items():
            estimate = Estimate.of(scores[metric][None], sheet.step(jackknife, metric))
            interval = estimate.score_interval(metric.lowest, metric.highest)
            ends = (interval.low, interval.high)
            entries[f"{key}_interval"] = [finite(_in_a_run(metric, end)) for end in ends]
            entries["guessing"][key] = finite(_in_a_run(metric, guesses[metric]))
        found = sheet.findings()
        worst = [
            Mistake(row, each.truth, each.prediction, *marks(self.val, row))
            for each in found.worst
            for row in [rows[each.index]]
        ]
        return entries | replace(found, worst=worst).as_json()


def _in_a_run(metric: Metric, value: float) -> float:
    """A run gives every score from 0 to 1 as a percentage."""
    return float(value) * (100 if (metric.lowest, metric.highest) == (0, 1) else 1)


def write_findings(folder: Path, summary: dict[str, Any]) -> list[str]:
    """Write per_class.csv from a run's metrics and findings. Returns the lines to print."""
    by_class = summary["per_class"]
    columns = next(iter(by_class.values()))
    rows = ([name, *row.values()] for name, row in by_class.items())
    write_csv(folder / "per_class.csv", [["class", *columns], *rows])
    lines = [f"Validation {phrase}." for phrase in scores_in_words(summary)]
    lines.append(f"{hardest(by_class)} Each one's scores are in per_class.csv.".lstrip())
    if "threshold" in summary:
        lines.append(
            f"Boxes are predicted from a confidence of {summary['threshold']:.2f}, which has the "
            "best F1 on the validation images."
        )
    return list(map(printable, lines))
