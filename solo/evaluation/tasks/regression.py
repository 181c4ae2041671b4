"""Numbers for each image: ridge regression."""

from typing import cast

import numpy as np
import torch

from solo.data.infer.description import some
from solo.data.sources.base import Source
from solo.data.sources.targets import Numbers
from solo.errors import DataError
from solo.eval.findings import Findings
from solo.evaluation import metrics
from solo.evaluation.metrics import MAE, R2, Metric, Scores
from solo.evaluation.probe import Examples, fit_probe
from solo.evaluation.scoring.whole_image import NumberSheet
from solo.evaluation.tasks.base import DownstreamTask, SplitFeatures
from solo.inference.predictor import Head

_BINS = 5  # of the first target. They stand for classes when labels are drawn.


class Regression(DownstreamTask):
    name = head_task = "regression"
    targets = "numbers"

    def __init__(self, train: Source, val: Source, ignored: list[int]) -> None:
        super().__init__(train, val, ignored)
        self.metrics = [R2, MAE]
        self.names = cast(Numbers, train.targets).names
        self.train_values = cast(Numbers, train.targets).values.astype(float)
        self.val_values = cast(Numbers, val.targets).values.astype(float)
        for key, values in (("--train", self.train_values), ("--val", self.val_values)):
            if constant := [self.names[c] for c in np.flatnonzero(np.ptp(values, axis=0) == 0)]:
                raise DataError(f"{key} has only one value of {some(constant)}. R² needs more.")
        bins = np.array_split(np.argsort(self.train_values[:, 0], kind="stable"), _BINS)
        self.members = {f"fifth {n + 1} of {self.names[0]}": rows for n, rows in enumerate(bins)}

    def fit(self, features: SplitFeatures, rows: np.ndarray) -> Head:
        """The targets are standardised meanwhile, so that each counts alike in cross-validation."""
        values = torch.from_numpy(self.train_values[rows])
        mean = values.mean(0)
        spread = values.std(0, correction=0).clamp(min=1e-30)
        targets = ((values - mean) / spread).float()
        weights = torch.ones(len(rows))
        examples = Examples(features.train[rows], targets, weights, len(self.names), "identity")
        head = fit_probe(examples, self.groups[rows], features.device)
        return Head((head.weight * spread[:, None]).float(), (head.bias * spread + mean).float())

    def score(self, features: SplitFeatures, head: Head) -> Scores:
        return metrics.of_numbers(self.jackknife, self.val_values, features.logits(head).numpy())

    def guessing(self) -> dict[Metric, float]:
        return NumberSheet(self.names, self.val_values, self.val_values).guessing()

    def findings(self, features: SplitFeatures, head: Head) -> Findings:
        return NumberSheet(self.names, self.val_values, features.logits(head).numpy()).findings()
