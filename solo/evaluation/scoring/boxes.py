"""The scores of boxes: COCO's mAP, and precision and recall at one confidence."""

from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np

from solo.data.sources.base import Source
from solo.data.sources.targets import Boxes
from solo.eval.findings import PICTURES_SHOWN, Confusion, Findings, Mistake, per_class
from solo.eval.intervals import Jackknife
from solo.evaluation.metrics import BOX_MAP, BOX_MAP50, Metric, Scores, mean_of_known
from solo.evaluation.scoring.average_precision import average_precision
from solo.evaluation.scoring.matching import FALSE, HIT, IGNORED, IOU_THRESHOLDS, Matches, match
from solo.evaluation.scoring.sheet import ScoreSheet, rates, without_intervals
from solo.inference.dense import LEAST_CONFIDENCE

_WITHOUT_HITS = 0.5  # the threshold of a detector that has found nothing


@dataclass(frozen=True)
class BoxSheet(ScoreSheet):
    keys = {BOX_MAP: "val_map", BOX_MAP50: "val_map50"}

    names: list[str]
    images: int
    matches: Matches  # of all images, one after another
    image_of_box: np.ndarray
    image_of_object: np.ndarray
    threshold: float | None = None  # for the findings. By default it is the one with the best F1.

    @staticmethod
    def outcome(val: Source, index: int, answer: Any) -> Matches:
        return match(cast(Boxes, val.targets).of(index, *answer.shape), answer)

    @classmethod
    def of(cls, val: Source, names: list[str], outcomes: list[Any]) -> Self:
        joined = Matches(*map(np.concatenate, zip(*outcomes, strict=True)))
        counts = np.array([(len(each.classes), len(each.true_classes)) for each in outcomes])
        of_box, of_object = (np.repeat(np.arange(len(outcomes)), column) for column in counts.T)
        return cls(names, len(outcomes), joined, of_box, of_object)

    def _precisions(self, jackknife: Jackknife) -> np.ndarray:
        """(1 + blocks, classes, IoU thresholds). A class without objects has NaN."""
        matches, count = self.matches, len(self.names)
        objects = jackknife.histogram(self.image_of_object, matches.true_classes, count)
        order = np.lexsort((-matches.confidences, matches.classes))  # ties keep the images' order
        of_each = np.split(order, np.searchsorted(matches.classes[order], np.arange(1, count)))
        values = np.empty((len(objects), count, len(IOU_THRESHOLDS)))
        for number, rows in enumerate(of_each):
            blocks = jackknife.blocks[self.image_of_box[rows]]
            for column, marks in enumerate(matches.marks[rows].T):
                counts = marks != IGNORED
                values[:, number, column] = average_precision(
                    marks[counts] == HIT, blocks[counts], objects[:, number]
                )
        return values

    def scores(self, jackknife: Jackknife) -> Scores:
        values = self._precisions(jackknife)
        return {BOX_MAP: mean_of_known(values.mean(2)), BOX_MAP50: mean_of_known(values[:, :, 0])}

    def guessing(self) -> dict[Metric, float]:
        return dict.fromkeys(self.keys, 0.0)

    def best_threshold(self) -> float:
        """The confidence with the best F1 at IoU 0.5, over the boxes of all classes.

        It lies halfway between two boxes, so that rounding moves neither across it.
        """
        marks = self.matches.marks[:, 0]
        if not (marks == HIT).any():
            return _WITHOUT_HITS
        negated, ranks = np.unique(-self.matches.confidences.astype(float), return_inverse=True)
        hits, shown = (np.bincount(ranks, w).cumsum() for w in (marks == HIT, marks != IGNORED))
        best = int(np.argmax(hits / (shown + len(self.image_of_object))))
        confidences = np.append(-negated, min(LEAST_CONFIDENCE, -negated[-1]))
        return float(confidences[best : best + 2].mean())

    def findings(self) -> Findings:
        matches, count = self.matches, len(self.names)
        threshold = self.best_threshold() if self.threshold is None else self.threshold
        is_false = (matches.confidences >= threshold) & (matches.marks[:, 0] == FALSE)
        is_found = matches.found_with >= threshold
        right, false, true = (
            np.bincount(classes, minlength=count)
            for classes in (
                matches.true_classes[is_found],
                matches.classes[is_false],
                matches.true_classes,
            )
        )
        precisions = 100 * self._precisions(without_intervals(self.images))[0]
        areas = {"ap": precisions.mean(1), "ap50": precisions[:, 0]}
        others = np.where(matches.taken_with >= threshold, matches.taken_for, count)
        answers = np.where(is_found, matches.true_classes, others)
        cells = np.stack([matches.true_classes, answers, np.ones_like(answers)], axis=1)
        return Findings(
            per_class(self.names, boxes=true, **rates(right, right + false, true), **areas),
            Confusion.of(self.names, cells, has_missed=True),
            self._worst(is_found, is_false),
            threshold,
        )

    def _worst(self, is_found: np.ndarray, is_false: np.ndarray) -> list[Mistake]:
        """The images with the most missed objects and false boxes."""
        objects, missed, false = (
            np.bincount(images, minlength=self.images)
            for images in (
                self.image_of_object,
                self.image_of_object[~is_found],
                self.image_of_box[is_false],
            )
        )
        return [
            Mistake(i, f"{objects[i]} labelled", f"{missed[i]} missed, {false[i]} false")
            for i in np.argsort(-(missed + false), kind="stable")[:PICTURES_SHOWN].tolist()
            if missed[i] + false[i]
        ]
