"""What `solo evaluate` asks of a kind of task."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from solo.data.groups import with_likely_groups
from solo.data.sources.base import Source
from solo.eval.findings import Findings
from solo.eval.intervals import Jackknife
from solo.evaluation.metrics import Metric, Scores
from solo.evaluation.propagation import NeighbourGraph
from solo.inference.features import Extractor
from solo.inference.predictor import Head, HeadTask, Outputs

_SCORED_AT_A_TIME = 8192  # images


@dataclass(frozen=True)
class SplitFeatures:
    """One model's. Each is a tensor or `DiskArrays`, with a row for each image."""

    train: Any
    val: Any
    device: torch.device  # on which probes are fitted and applied
    graph: NeighbourGraph | None = None  # of the training images, and then the unlabelled ones

    def logits(self, head: Head) -> Tensor:
        """The head's (N, K) outputs for the validation images, on the CPU."""
        head = head.to(self.device)
        parts = self.val.split(_SCORED_AT_A_TIME)
        return torch.cat([head(part.to(self.device)).cpu() for part in parts])


class DownstreamTask(ABC):
    """The labelled images of a comparison. Every image of `train` and `val` has a target."""

    name: ClassVar[str]
    targets: ClassVar[str]  # the kind that it reads: classes, multilabel, numbers or masks
    head_task: ClassVar[HeadTask]  # as which its predictor is stored
    allows_overlap: ClassVar[bool] = False  # of the training and the validation images
    uses_unlabelled: ClassVar[bool] = False  # whether `fit` reads the features' `graph`
    default_draws: ClassVar[int] = 20
    default_shots: ClassVar[tuple[int, ...]] = (1, 5, 20)
    needs_full_draws: ClassVar[bool] = False  # or else a rare class gives what it has

    # A subclass sets these.
    metrics: list[Metric]  # the first is the headline
    names: list[str]  # of the head's outputs
    members: dict[str, np.ndarray]  # the training rows of each class from which labels are drawn

    def __init__(self, train: Source, val: Source, ignored: list[int]) -> None:
        """`ignored` has the values of `--ignore-label`."""
        self.train = train
        self.val = val
        self.groups = with_likely_groups(train).group_numbers()
        self.jackknife = Jackknife(with_likely_groups(val).group_numbers())
        self.warnings: list[str] = []

    def prepare(self, extractor: Extractor) -> None:  # noqa: B027
        """Give a model the input that this task needs, if that is not its own."""

    def encode(self, extractor: Extractor, source: Source, title: str) -> tuple[np.ndarray, Any]:
        """The positions of the readable images, and their features."""
        return extractor.table(source, title)

    @abstractmethod
    def fit(self, features: SplitFeatures, rows: np.ndarray) -> Head:
        """A head from the labels of these training rows alone."""

    @abstractmethod
    def score(self, features: SplitFeatures, head: Head) -> Scores:
        """Every metric on the validation images."""

    def trial(self, features: SplitFeatures, rows: np.ndarray) -> tuple[Scores, Head | None]:
        """The scores that these training rows give, and the head if that took one."""
        head = self.fit(features, rows)
        return self.score(features, head), head

    @abstractmethod
    def guessing(self) -> dict[Metric, float]:
        """The trivial baseline: each metric for the best answer that does not look at the image."""

    @abstractmethod
    def findings(self, features: SplitFeatures, head: Head) -> Findings:
        """Where this head goes wrong, for the report."""

    def outputs(self) -> Outputs:
        """What the head's outputs mean."""
        return Outputs(self.head_task, self.names)

    def step(self, metric: Metric) -> float:
        """How far one validation image, or one group, can move `metric`. See `Estimate`."""
        return metric.step(self.jackknife)
