"""One class for each image: multinomial logistic regression."""

import numpy as np
import torch

from solo.data.infer.description import some
from solo.data.sources.base import Source
from solo.errors import DataError
from solo.eval import balance
from solo.eval.findings import Findings
from solo.evaluation import metrics
from solo.evaluation.metrics import ACCURACY, BALANCED_ACCURACY, Metric, Scores
from solo.evaluation.probe import Examples, fit_probe
from solo.evaluation.scoring.whole_image import ClassSheet, guessing_of_classes
from solo.evaluation.tasks.base import DownstreamTask, SplitFeatures
from solo.inference.predictor import Head


class Classes(DownstreamTask):
    name = "classes"
    head_task = "classes"
    targets = "classes"
    needs_full_draws = True
    uses_unlabelled = True

    def __init__(self, train: Source, val: Source, ignored: list[int]) -> None:
        super().__init__(train, val, ignored)
        present = np.unique(train.labels)
        if unknown := [val.classes[label] for label in np.setdiff1d(val.labels, present)]:
            raise DataError(
                f"--val has classes of which --train has no usable image: {some(unknown)}. "
                "Add some, or remove those classes from --val."
            )
        self.names = [train.classes[label] for label in present]
        if len(self.names) < 2:
            raise DataError(f"--train has one class, {some(self.names)}. It needs two or more.")
        self.train_labels = np.searchsorted(present, train.labels)
        self.val_labels = np.searchsorted(present, val.labels)
        self.members = {
            name: np.flatnonzero(self.train_labels == label)
            for label, name in enumerate(self.names)
        }
        val_counts = np.bincount(self.val_labels, minlength=len(present))
        if absent := [self.names[label] for label in np.flatnonzero(val_counts == 0)]:
            self.warnings.append(f"--val has no image of {some(absent)}, so no score covers it.")
        self.is_uneven = any(map(balance.is_uneven, (val_counts, np.bincount(self.train_labels))))
        self.metrics = [ACCURACY, BALANCED_ACCURACY]
        if self.is_uneven:
            self.metrics.reverse()

    def fit(self, features: SplitFeatures, rows: np.ndarray) -> Head:
        labels = torch.from_numpy(self.train_labels[rows])
        weights = 1 / labels.bincount()[labels] if self.is_uneven else torch.ones(len(rows))
        if features.graph and len(rows) < len(features.graph.feats):
            return features.graph.fit(torch.from_numpy(rows), labels, weights, len(self.names))
        examples = Examples(features.train[rows], labels, weights, len(self.names), "softmax")
        return fit_probe(examples, self.groups[rows], features.device)

    def score(self, features: SplitFeatures, head: Head) -> Scores:
        predicted = features.logits(head).argmax(1).numpy()
        return metrics.of_classes(self.jackknife, self.val_labels, predicted)

    def guessing(self) -> dict[Metric, float]:
        return guessing_of_classes(self.val_labels)

    def step(self, metric: Metric) -> float:
        return metric.step(self.jackknife, self.val_labels)

    def findings(self, features: SplitFeatures, head: Head) -> Findings:
        confidence, predicted = (each.numpy() for each in features.logits(head).softmax(1).max(1))
        return ClassSheet(self.names, self.val_labels, predicted, confidence).findings()
