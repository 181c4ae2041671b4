"""The scores of masks."""

from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np

from solo.data.class_masks import ClassMasks, wrong_size
from solo.data.sources.base import Source
from solo.eval.findings import PICTURES_SHOWN, Confusion, Findings, Mistake, per_class
from solo.eval.intervals import Jackknife
from solo.evaluation import metrics
from solo.evaluation.metrics import MIOU, PIXEL_ACCURACY, Metric, Scores
from solo.evaluation.scoring.sheet import ScoreSheet, rates

_PIXELS_AT_A_TIME = 1 << 22


def confusion_cells(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Rows of (true class, answer, pixels). A true class of `classes` is ignored."""
    counts = np.zeros((classes + 1) * classes, np.int64)
    lines = max(_PIXELS_AT_A_TIME // truth.shape[1], 1)
    for top in range(0, len(truth), lines):
        cells = truth[top : top + lines].astype(np.int64) * classes + predicted[top : top + lines]
        counts += np.bincount(cells.ravel(), minlength=len(counts))
    found = np.flatnonzero(counts[: classes * classes])
    return np.stack([*np.divmod(found, classes), counts[found]], axis=1)


def guessing_of_masks(pixels: np.ndarray) -> dict[Metric, float]:
    """Every pixel gets the largest class. `pixels` has the size of each."""
    share = pixels.max() / max(pixels.sum(), 1)
    return {MIOU: share / max(np.count_nonzero(pixels), 1), PIXEL_ACCURACY: share}


@dataclass(frozen=True)
class MaskSheet(ScoreSheet):
    keys = {MIOU: "val_miou", PIXEL_ACCURACY: "val_pixel_acc"}

    names: list[str]
    cells: list[np.ndarray]  # each image's `confusion_cells`

    @staticmethod
    def outcome(val: Source, index: int, answer: Any) -> np.ndarray:
        masks = cast(ClassMasks, val.targets)
        truth = masks.classes(index)
        if truth.shape != answer.shape:
            raise wrong_size(val, index, truth.shape, answer.shape)
        return confusion_cells(truth, answer, len(masks.names))

    @classmethod
    def of(cls, val: Source, names: list[str], outcomes: list[Any]) -> Self:
        return cls(names, outcomes)

    def _pixels(self) -> np.ndarray:
        """(3, images, classes): those that are right, those predicted, and the true ones."""
        pixels = np.zeros((3, len(self.cells), len(self.names)), np.int64)
        for index, (truth, answer, count) in enumerate(cells.T for cells in self.cells):
            parts = ((truth, count * (truth == answer)), (answer, count), (truth, count))
            pixels[:, index] = [np.bincount(*part, len(self.names)) for part in parts]
        return pixels

    def scores(self, jackknife: Jackknife) -> Scores:
        right, predicted, true = self._pixels()
        return metrics.of_masks(jackknife, right, predicted + true - right)

    def guessing(self) -> dict[Metric, float]:
        return guessing_of_masks(self._pixels()[2].sum(0))

    def findings(self) -> Findings:
        right, predicted, true = self._pixels().sum(1)
        iou = 100 * metrics.ratio(right, predicted + true - right)
        return Findings(
            per_class(self.names, pixels=true, **rates(right, predicted, true), iou=iou),
            Confusion.of(self.names, np.concatenate(self.cells)),
            self.ranked()[:PICTURES_SHOWN],
        )

    def ranked(self) -> list[Mistake]:
        """The images with a labelled pixel, from the smallest share of right pixels upward."""
        right, _, true = self._pixels().sum(2)
        shares = metrics.ratio(right, true)
        return [
            Mistake(index, "the label", f"{shares[index]:.1%} of pixels right")
            for index in np.argsort(shares, kind="stable").tolist()
            if true[index]
        ]
