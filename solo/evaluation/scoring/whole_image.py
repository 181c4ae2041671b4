"""The scores of classes, several labels and numbers."""

from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np

from solo.data.sources.base import Source
from solo.data.sources.targets import MultiLabels, Numbers
from solo.eval import balance
from solo.eval.findings import MISTAKES_SHOWN, Confusion, Findings, Mistake, per_class
from solo.eval.intervals import Jackknife
from solo.evaluation import metrics
from solo.evaluation.metrics import (
    ACCURACY,
    AUROC,
    BALANCED_ACCURACY,
    MAE,
    MAP,
    R2,
    Metric,
    Scores,
    ratio,
)
from solo.evaluation.scoring.sheet import ScoreSheet, rates, without_intervals


@dataclass(frozen=True)
class ClassSheet(ScoreSheet):
    keys = {BALANCED_ACCURACY: "val_balanced_acc", ACCURACY: "val_acc1"}

    names: list[str]
    truth: np.ndarray  # (N,)
    predicted: np.ndarray
    confidence: np.ndarray
    loss: float = 0.0
    caption: str = "{} ({:.0%})"  # formats a predicted class and its confidence

    @staticmethod
    def outcome(val: Source, index: int, answer: Any) -> tuple[int, float, float]:
        logits = np.asarray(answer, np.float64)
        shifted = logits - logits.max()
        total = np.exp(shifted).sum()
        return int(logits.argmax()), 1 / total, np.log(total) - shifted[val.label(index)]

    @classmethod
    def of(cls, val: Source, names: list[str], outcomes: list[Any]) -> Self:
        predicted, confidence, losses = map(np.array, zip(*outcomes, strict=True))
        return cls(names, np.asarray(val.labels), predicted, confidence, float(losses.mean()))

    @property
    def metrics(self) -> list[Metric]:
        return list(self.keys)[:: 1 if balance.is_uneven(np.bincount(self.truth)) else -1]

    def scores(self, jackknife: Jackknife) -> Scores:
        return metrics.of_classes(jackknife, self.truth, self.predicted)

    def losses(self) -> dict[str, float]:
        return {"val_loss": self.loss}

    def guessing(self) -> dict[Metric, float]:
        return guessing_of_classes(self.truth)

    def step(self, jackknife: Jackknife, metric: Metric) -> float:
        return metric.step(jackknife, self.truth)

    def findings(self) -> Findings:
        is_right = self.truth == self.predicted
        right, predicted, true = (
            np.bincount(labels, minlength=len(self.names))
            for labels in (self.truth[is_right], self.predicted, self.truth)
        )
        cells = np.stack([self.truth, self.predicted, np.ones_like(self.truth)], axis=1)
        return Findings(
            per_class(self.names, images=true, **rates(right, predicted, true)),
            Confusion.of(self.names, cells),
            self.surest_mistakes(),
        )

    def surest_mistakes(self) -> list[Mistake]:
        wrong = np.flatnonzero(self.predicted != self.truth)
        mistakes = []
        for index in wrong[_highest(self.confidence[wrong])].tolist():
            answer = self.caption.format(self.names[self.predicted[index]], self.confidence[index])
            mistakes.append(Mistake(index, self.names[self.truth[index]], answer))
        return mistakes


def guessing_of_classes(truth: np.ndarray) -> dict[Metric, float]:
    majority, chance = balance.guessing(truth)
    return {ACCURACY: majority / 100, BALANCED_ACCURACY: chance / 100}


@dataclass(frozen=True)
class _ColumnSheet(ScoreSheet):
    names: list[str]
    truth: np.ndarray  # (N, K)
    predicted: np.ndarray

    @staticmethod
    def outcome(val: Source, index: int, answer: Any) -> np.ndarray:
        return np.array(answer)

    @classmethod
    def of(cls, val: Source, names: list[str], outcomes: list[Any]) -> Self:
        return cls(names, cast(MultiLabels | Numbers, val.targets).values, np.stack(outcomes))

    def _each_column(self, metric: Metric) -> np.ndarray:
        whole = without_intervals(len(self.truth))
        columns = zip(self.names, self.truth.T, self.predicted.T, strict=True)
        sheets = (type(self)([name], true[:, None], own[:, None]) for name, true, own in columns)
        return np.array([sheet.scores(whole)[metric][0] for sheet in sheets])


class LabelSheet(_ColumnSheet):
    """`truth` is 1, 0, or -1 where unknown. A label is predicted if its logit is above 0."""

    keys = {MAP: "val_map", AUROC: "val_auroc"}

    def scores(self, jackknife: Jackknife) -> Scores:
        return metrics.of_labels(jackknife, self.truth, self.predicted)

    def guessing(self) -> dict[Metric, float]:
        whole = without_intervals(len(self.truth))
        scores = metrics.of_labels(whole, self.truth, np.zeros(self.truth.shape))
        return {metric: values[0] for metric, values in scores.items()}

    def findings(self) -> Findings:
        is_true, is_known = self.truth == 1, self.truth >= 0
        is_said = self.predicted > 0
        errors = np.where(is_known, np.where(is_true, -self.predicted, self.predicted), 0).max(1)
        worst = [
            Mistake(index, self._text(is_true[index]), self._text(is_said[index]))
            for index in _highest(errors).tolist()
            if errors[index] > 0
        ]
        counts = (is_true & is_said).sum(0), (is_known & is_said).sum(0), is_true.sum(0)
        areas = {"ap": 100 * self._each_column(MAP), "auroc": 100 * self._each_column(AUROC)}
        return Findings(
            per_class(self.names, images=counts[2], **rates(*counts), **areas), worst=worst
        )

    def _text(self, present: np.ndarray) -> str:
        return "; ".join(self.names[label] for label in np.flatnonzero(present)) or "no label"


class NumberSheet(_ColumnSheet):
    keys = {R2: "val_r2", MAE: "val_mae"}

    def scores(self, jackknife: Jackknife) -> Scores:
        return metrics.of_numbers(jackknife, self.truth.astype(float), self.predicted)

    def guessing(self) -> dict[Metric, float]:
        errors = np.abs(self.truth - np.nanmedian(self.truth.astype(float), axis=0))
        return {R2: 0.0, MAE: np.nanmean(errors, axis=0).mean()}

    def findings(self) -> Findings:
        errors = np.nan_to_num(ratio(np.abs(self.predicted - self.truth), self.truth.std(0)))
        worst = [
            Mistake(index, _numbers(self.truth[index]), _numbers(self.predicted[index]))
            for index in _highest(errors.max(1)).tolist()
        ]
        columns = {"r2": self._each_column(R2), "mae": self._each_column(MAE)}
        images = np.isfinite(self.truth).sum(0)
        return Findings(per_class(self.names, images=images, **columns), worst=worst)


def _highest(values: np.ndarray) -> np.ndarray:
    return np.argsort(-values, kind="stable")[:MISTAKES_SHOWN]


def _numbers(values: np.ndarray) -> str:
    return "; ".join(f"{value:.4g}" for value in values)
