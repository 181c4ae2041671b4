"""The scores of detectors on the validation images, with their intervals."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from solo.data import prefetch
from solo.data.guard import Guard
from solo.data.sources.targets import Masks
from solo.eval.intervals import Estimate, Jackknife
from solo.evaluation import metrics
from solo.evaluation.anomaly.detectors import Detector
from solo.evaluation.anomaly.images import Side
from solo.evaluation.anomaly.masks import DEFECT, GOOD, DefectMasks, pixel_auroc
from solo.evaluation.anomaly.results import PIXEL_AUROC, Alarms, Decisions
from solo.evaluation.metrics import AUROC, Metric, Scores
from solo.evaluation.results import ALL, Difference, Result
from solo.inference.anomaly_maps import enlarged
from solo.progress import activity


class Scoring:
    """The images of one part count as one observation."""

    def __init__(self, val: Side, guard: Guard) -> None:
        self.val = val
        self.is_defective = val.truth.is_defective
        self.jackknife = Jackknife(val.parts)
        self.masks = None
        self.images_without_mask = 0
        self._is_marked = np.zeros(len(val.source), bool)
        if isinstance(val.source.targets, Masks):
            self.masks = DefectMasks(val.source, "--val")
            self._is_marked = self.masks.show_defects(val.glance.shapes)
            self._check_masks(guard)

    def _check_masks(self, guard: Guard) -> None:
        source = self.val.source
        if (unmarked := self.is_defective & ~self._is_marked).any():
            self.images_without_mask = int(unmarked.sum())
            guard.warn(
                f"{unmarked.sum()} defective images have no mask or an empty one, such as "
                f"{source.name(int(unmarked.argmax()))}. The pixels' AUROC leaves them out."
            )
        if (marked := ~self.is_defective & self._is_marked).any():
            guard.warn(
                f"{marked.sum()} good images have a mask that marks a defect, such as "
                f"{source.name(int(marked.argmax()))}. The pixels' AUROC follows the masks. If 0 "
                "is not their background, say so with --mask-values, as in 255=good,0=defect."
            )

    def truth_of_pixels(self, index: int) -> np.ndarray | None:
        """Where an image's mask marks a defect, or None if it marks none."""
        if not (self.masks and self._is_marked[index]):
            return None
        return self.masks.read(index) == DEFECT

    def scores(self, detector: Detector) -> Scores:
        found = {AUROC: self._auroc(self.is_defective, detector.scores)}
        if self._is_marked.any():
            with activity("Scoring the pixels"):
                pixels = self._pixels(detector)
                sample = detector.patch_scores.numpy()
                found[PIXEL_AUROC] = pixel_auroc(self.jackknife, pixels, sample)
        return found

    def _auroc(self, truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
        return metrics.of_labels(self.jackknife, truth[:, None], scores[:, None])[AUROC]

    def _pixels(self, detector: Detector) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        assert self.masks
        rows = np.flatnonzero(self._is_marked | ~self.is_defective)
        for index in prefetch.each(self.val.source, rows):
            shape = tuple(self.val.glance.shapes[index].tolist())
            if self._is_marked[index] or (self.masks.has_ignored and self.masks.files.known[index]):
                truth = self.masks.read(index)
            else:
                truth = np.full(shape, GOOD, np.uint8)
            grid = detector.patch_scores[index].view(detector.grid)
            yield index, enlarged(grid, shape).numpy(), truth

    def _estimate(self, replicates: np.ndarray, metric: Metric) -> Estimate:
        step = self.jackknife.balanced_step(self.is_defective) if metric.is_rate else 0.0
        return Estimate.of(replicates[None], step)

    def result(self, name: str, scores: Scores) -> Result:
        intervals = {m: self._estimate(values, m).score_interval() for m, values in scores.items()}
        return Result(name, ALL, intervals)

    def differences(self, scores: dict[str, Scores], given: list[str]) -> list[Difference]:
        found = []
        for model, other in itertools.combinations(scores, 2):
            if model in given:
                gains = scores[model][AUROC] - scores[other][AUROC]
                interval = self._estimate(gains, AUROC).difference_interval()
                found.append(Difference(model, other, ALL, interval, interval.outcome()))
        return found

    def with_alarms(self, decisions: Decisions, scores: np.ndarray) -> Decisions:
        is_flagged = scores > decisions.threshold

        def alarms(rows: np.ndarray) -> Alarms:
            parts = Jackknife(self.val.parts[rows])
            shares = metrics.mean(parts, is_flagged[rows])
            share = Estimate.of(shares[None], 1 / parts.group_count).score_interval()
            auroc = None
            if self.is_defective[rows].any():
                auroc = float(self._auroc(np.where(rows, 1, -1 * self.is_defective), scores)[0])
            return Alarms(int(rows.sum()), int(is_flagged[rows].sum()), share, auroc)

        kinds = self.val.truth.kinds
        return replace(
            decisions,
            good=alarms(~self.is_defective),
            defective=alarms(self.is_defective),
            kinds={k: alarms(kinds == k) for k in np.unique(kinds[self.is_defective]).tolist()},
        )
