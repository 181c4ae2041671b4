"""What each task does with a predictor's answers."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import numpy as np

from solo.data.sources.base import Source
from solo.eval.findings import Findings
from solo.eval.intervals import Jackknife
from solo.evaluation.metrics import Metric, Scores, ratio


class ScoreSheet(ABC):
    """The answers for some images, beside the truth. An image is known by its place among them."""

    keys: ClassVar[dict[Metric, str]]  # what a run calls each score. The first is its headline.

    @staticmethod
    @abstractmethod
    def outcome(val: Source, index: int, answer: Any) -> Any:
        """As `Scorer.outcome`."""

    @classmethod
    @abstractmethod
    def of(cls, val: Source, names: list[str], outcomes: list[Any]) -> Self:
        """From an outcome for each image of `val`."""

    @abstractmethod
    def scores(self, jackknife: Jackknife) -> Scores: ...

    @abstractmethod
    def guessing(self) -> dict[Metric, float]:
        """The trivial baseline: each metric for the best answer that does not look at the image."""

    @abstractmethod
    def findings(self) -> Findings: ...

    @property
    def metrics(self) -> list[Metric]:
        """The first is that by which models are compared."""
        return list(self.keys)

    def losses(self) -> dict[str, float]:
        """More for a run's row."""
        return {}

    def step(self, jackknife: Jackknife, metric: Metric) -> float:
        return metric.step(jackknife)


def without_intervals(images: int) -> Jackknife:
    """Its replicates cost nothing, and only the first means anything."""
    return Jackknife(np.zeros(images, np.int64))


def rates(right: np.ndarray, predicted: np.ndarray, true: np.ndarray) -> dict[str, np.ndarray]:
    """Each class's precision and recall in percent, from its three counts."""
    return {"precision": 100 * ratio(right, predicted), "recall": 100 * ratio(right, true)}
