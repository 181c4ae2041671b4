"""The metrics. Each function returns jackknife replicates: the first is the value on all images.

They agree with scikit-learn's. A class or label that the images lack is left out of a mean.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from solo.eval.intervals import Jackknife


@dataclass(frozen=True)
class Metric:
    name: str  # in JSON
    title: str  # in sentences
    is_percentage: bool = False
    is_rate: bool = True  # it counts hits, so a small set can be perfect by chance
    higher_is_better: bool = True
    lowest: float = 0.0
    highest: float = 1.0

    @property
    def scale(self) -> int:
        return 100 if self.is_percentage else 1

    def step(self, jackknife: Jackknife, labels: np.ndarray | None = None) -> float:
        """How far one image, or one group, can move it. See `Estimate`."""
        if self == BALANCED_ACCURACY and labels is not None:
            return jackknife.balanced_step(labels)
        return 1 / jackknife.group_count if self.is_rate else 0.0

    def text(self, value: float, sign: str = "") -> str:
        """`value` is in the reported unit. `sign` is "+" to show a gain as such."""
        if self.is_percentage:
            return f"{value:{sign}.1f}"
        return f"{value:{sign}.3f}" if self.highest == 1 else f"{value:{sign}.4g}"


ACCURACY = Metric("accuracy", "accuracy", is_percentage=True)
BALANCED_ACCURACY = Metric("balanced_accuracy", "balanced accuracy", is_percentage=True)
MAP = Metric("mAP", "mAP")
AUROC = Metric("AUROC", "AUROC")
R2 = Metric("r2", "R²", is_rate=False, lowest=-math.inf)
MAE = Metric("MAE", "MAE", is_rate=False, higher_is_better=False, highest=math.inf)
MIOU = Metric("mIoU", "mIoU", is_percentage=True, is_rate=False)
PIXEL_ACCURACY = Metric("pixel_accuracy", "pixel accuracy", is_percentage=True, is_rate=False)
BOX_MAP = Metric("mAP", "mAP", is_percentage=True, is_rate=False)
BOX_MAP50 = Metric("mAP50", "mAP50", is_percentage=True, is_rate=False)
RECALL_AT = {k: Metric(f"recall@{k}", f"recall@{k}") for k in (1, 5, 10)}

_SIDES: tuple[Literal["left", "right"], ...] = ("left", "left", "right")

Scores = dict[Metric, np.ndarray]


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator > 0, denominator, np.nan)


def mean_of_known(values: np.ndarray) -> np.ndarray:
    return ratio(np.nansum(values, axis=1), np.isfinite(values).sum(1))


def mean(jackknife: Jackknife, values: np.ndarray) -> np.ndarray:
    return ratio(jackknife.sums(values.astype(float)), jackknife.sums(np.ones(len(values))))


def of_classes(jackknife: Jackknife, labels: np.ndarray, predicted: np.ndarray) -> Scores:
    hits = labels == predicted
    size = int(labels.max()) + 1
    right = jackknife.histogram(hits, labels[hits], size)
    recalls = ratio(right, jackknife.histogram(slice(None), labels, size))
    return {ACCURACY: mean(jackknife, hits), BALANCED_ACCURACY: mean_of_known(recalls)}


def of_labels(jackknife: Jackknife, truth: np.ndarray, scores: np.ndarray) -> Scores:
    """Macro averages, from (N, K) scores. `truth` is 1, 0, or anything else where unknown."""
    precisions = []
    areas = []
    for column, values in zip(truth.T, scores.T, strict=True):
        # Both curves change only at the scores of positives, so those are the histograms' bins.
        thresholds = np.unique(-values[column == 1])
        size = len(thresholds) + 1
        positives, at_least, above = (
            jackknife.histogram(rows, np.searchsorted(thresholds, -values[rows], side), size)
            for rows, side in zip((column == 1, column == 0, column == 0), _SIDES, strict=True)
        )
        true = positives.cumsum(1)
        false = at_least.cumsum(1)
        precision = true / np.maximum(true + false, 1)
        has_negatives = false[:, -1] > 0  # without any, every ranking would be perfect
        precisions.append(ratio((positives * precision).sum(1), true[:, -1] * has_negatives))
        wrong_pairs = (positives * (false + above.cumsum(1))).sum(1) / 2
        areas.append(1 - ratio(wrong_pairs, true[:, -1] * false[:, -1]))
    return {
        MAP: mean_of_known(np.stack(precisions, 1)),
        AUROC: mean_of_known(np.stack(areas, 1)),
    }


def of_numbers(jackknife: Jackknife, truth: np.ndarray, predicted: np.ndarray) -> Scores:
    """Means over the columns of (N, K) numbers. `truth` is NaN where unknown."""
    counts = jackknife.sums(np.isfinite(truth).astype(float))
    errors = np.where(np.isfinite(truth), predicted - truth, 0)
    centred = np.nan_to_num(truth - np.nanmean(truth, axis=0))
    squares = jackknife.sums(centred**2)
    variation = squares - ratio(jackknife.sums(centred) ** 2, counts)
    variation[variation < 1e-12 * squares[0]] = 0  # what rounding leaves of a constant
    return {
        R2: mean_of_known(1 - ratio(jackknife.sums(errors**2), variation)),
        MAE: mean_of_known(ratio(jackknife.sums(np.abs(errors)), counts)),
    }


def of_masks(jackknife: Jackknife, intersections: np.ndarray, unions: np.ndarray) -> Scores:
    """From the (N, K) numbers of pixels of each image and class."""
    right = jackknife.sums(intersections)
    either = jackknife.sums(unions)
    pixels = (right + either).sum(1) / 2  # a wrong pixel is in two unions
    return {
        MIOU: mean_of_known(ratio(right, either)),
        PIXEL_ACCURACY: ratio(right.sum(1), pixels),
    }
