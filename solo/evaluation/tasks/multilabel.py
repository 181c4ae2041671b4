"""Several labels for each image: one logistic regression for each label."""

from typing import cast

import numpy as np
import torch

from solo.data.infer.description import some
from solo.data.sources.base import Source
from solo.data.sources.targets import MultiLabels
from solo.errors import DataError
from solo.eval.findings import Findings
from solo.evaluation import metrics
from solo.evaluation.metrics import AUROC, MAP, Metric, Scores
from solo.evaluation.probe import Examples, fit_probe
from solo.evaluation.scoring.whole_image import LabelSheet
from solo.evaluation.tasks.base import DownstreamTask, SplitFeatures
from solo.inference.predictor import Head


class MultiLabel(DownstreamTask):
    name = head_task = "multilabel"
    targets = "multilabel"

    def __init__(self, train: Source, val: Source, ignored: list[int]) -> None:
        super().__init__(train, val, ignored)
        self.metrics = [MAP, AUROC]
        self.names = cast(MultiLabels, train.targets).names
        self.train_values = cast(MultiLabels, train.targets).values
        self.val_values = cast(MultiLabels, val.targets).values
        columns = zip(self.names, self.train_values.T, strict=True)
        self.members = {name: np.flatnonzero(column == 1) for name, column in columns}
        self.members["(no label)"] = np.flatnonzero((self.train_values != 1).all(1))
        for key, values, effect in (
            ("--train", self.train_values, "it cannot be learned"),
            ("--val", self.val_values, "no score covers it"),
        ):
            if not ((values == 1).any(0) & (values == 0).any(0)).any():
                raise DataError(f"{key} needs a label that some images have and others lack.")
            if absent := [self.names[label] for label in np.flatnonzero((values != 1).all(0))]:
                self.warnings.append(f"{key} has no image with {some(absent)}, so {effect}.")
            is_everywhere = (values == 1).any(0) & (values != 0).all(0)
            if always := [self.names[label] for label in np.flatnonzero(is_everywhere)]:
                self.warnings.append(f"{key} has no image without {some(always)}, so {effect}.")

    def fit(self, features: SplitFeatures, rows: np.ndarray) -> Head:
        targets = torch.from_numpy(self.train_values[rows]).float()
        targets[targets < 0] = torch.nan
        weights = torch.ones(len(rows))
        examples = Examples(features.train[rows], targets, weights, len(self.names), "sigmoid")
        return fit_probe(examples, self.groups[rows], features.device)

    def score(self, features: SplitFeatures, head: Head) -> Scores:
        return metrics.of_labels(self.jackknife, self.val_values, features.logits(head).numpy())

    def guessing(self) -> dict[Metric, float]:
        return LabelSheet(self.names, self.val_values, self.val_values).guessing()

    def findings(self, features: SplitFeatures, head: Head) -> Findings:
        return LabelSheet(self.names, self.val_values, features.logits(head).numpy()).findings()
