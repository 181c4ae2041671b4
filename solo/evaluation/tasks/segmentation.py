"""A class for each pixel: logistic regression on the patch features of whole images."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from solo import rng
from solo.data.infer.description import some
from solo.data.infer.legend import COLOUR, stored_value
from solo.data.sources.base import Source
from solo.errors import DataError
from solo.eval.findings import PICTURES_SHOWN, Findings
from solo.eval.mask_reading import with_ignored
from solo.evaluation import masks
from solo.evaluation.disk_arrays import DiskArrays
from solo.evaluation.metrics import MIOU, PIXEL_ACCURACY, Metric, Scores
from solo.evaluation.probe import Examples, fit_probe
from solo.evaluation.scoring.masks import MaskSheet, confusion_cells, guessing_of_masks
from solo.evaluation.tasks.base import DownstreamTask, SplitFeatures
from solo.inference import patch_features
from solo.inference.features import Extractor
from solo.inference.model_input import with_input
from solo.inference.predictor import Head, Outputs
from solo.inference.tiling import mask_of

# A head is fitted on a sample of the patches, which is at most this large.
_MOST_PATCHES = 50_000
_MOST_NUMBERS = 1 << 25


class Segmentation(DownstreamTask):
    name = head_task = "segmentation"
    targets = "masks"
    default_draws = 5

    def __init__(self, train: Source, val: Source, ignored: list[int]) -> None:
        super().__init__(train, val, ignored)
        self.metrics = [MIOU, PIXEL_ACCURACY]
        self.train_masks = masks.MaskSet(train, "--train")
        self.val_masks = masks.MaskSet(val, "--val")
        self.values = masks.find_classes(self.train_masks, self.val_masks, ignored)
        self.ignored = ignored
        self.names = self.values.names
        self.warnings += self.values.notes
        numbers = np.arange(len(self.names))
        holds, in_val = (
            np.stack([np.isin(numbers, table) for table in each.tables], axis=1)
            for each in (self.train_masks, self.val_masks)
        )
        self._check_classes(holds.max(1), in_val.max(1))
        self.members = dict(zip(self.names, map(np.flatnonzero, holds), strict=True))
        self.aspect = float(np.median([w / h for h, w in self.train_masks.shapes]))

    def _check_classes(self, in_train: np.ndarray, in_val: np.ndarray) -> None:
        """Each says which classes occur."""
        if in_train.sum() < 2 or not in_val.any():
            raise DataError(
                "Segmentation needs two classes in the masks of --train and one in those of --val. "
                f"Apart from ignored values, they hold {in_train.sum()} and {in_val.sum()}."
            )
        for key, present, effect in (
            ("--train", in_train, "it cannot be learned, and counts as an IoU of 0"),
            ("--val", in_val, "it counts only if it is predicted, as an IoU of 0"),
        ):
            if not present.all():
                names = some(self.names[number] for number in np.flatnonzero(~present))
                self.warnings.append(f"No mask of {key} holds the class {names}, so {effect}.")

    def prepare(self, extractor: Extractor) -> None:
        shape = patch_features.input_shape(extractor, self.aspect)
        extractor.spec = with_input(extractor.spec, shape, "whole")

    def encode(self, extractor: Extractor, source: Source, title: str) -> tuple[np.ndarray, Any]:
        indexes = []
        stored = DiskArrays()
        for index, patches in patch_features.patch_grids(extractor, source, title):
            indexes.append(index)
            stored.append(patches.numpy())
        return np.array(indexes), stored

    def fit(self, features: SplitFeatures, rows: np.ndarray) -> Head:
        """A patch's target is each class's share of its labelled pixels."""
        feats = []
        counts = []
        for row in rows.tolist():
            patches = features.train.read(row)
            pixels = self._pixels_of_each_class(row, *patches.shape[:2])
            quota = min(_MOST_PATCHES, _MOST_NUMBERS // patches.shape[2]) // len(rows)
            shuffled = rng.permutation(rng.key("patches", row), len(pixels))
            chosen = shuffled[pixels[shuffled].any(1)][: max(quota, 1)]
            feats.append(patches.reshape(len(pixels), -1)[chosen])
            counts.append(pixels[chosen] / max(pixels.sum(1).max(), 1))
        shares = torch.from_numpy(np.concatenate(counts)).float()
        labelled = shares.sum(1)
        examples = Examples(
            feats=torch.from_numpy(np.concatenate(feats)),
            targets=shares / labelled[:, None],
            weights=labelled,
            outputs=len(self.names),
            link="softmax",
        )
        groups = np.repeat(self.groups[rows], list(map(len, feats)))
        return fit_probe(examples, groups, features.device)

    def _pixels_of_each_class(self, row: int, lines: int, columns: int) -> np.ndarray:
        """(patches, classes)"""
        classes = self.train_masks.classes(row)
        height, width = classes.shape
        line = (2 * np.arange(height) + 1) * lines // (2 * height)
        column = (2 * np.arange(width) + 1) * columns // (2 * width)
        size = len(self.names) + 1
        cells = (line[:, None] * columns + column) * size + classes
        counts = np.bincount(cells.ravel(), minlength=lines * columns * size)
        return counts.reshape(-1, size)[:, :-1]

    def segment(
        self, features: SplitFeatures, head: Head, index: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The true and the predicted class of each pixel of a validation image."""
        truth = self.val_masks.classes(index)
        patches = torch.from_numpy(features.val.read(index)).to(features.device)
        return truth, mask_of(head.to(features.device)(patches).permute(2, 0, 1), truth.shape)

    def _sheet(self, features: SplitFeatures, head: Head) -> MaskSheet:
        pairs = (self.segment(features, head, index) for index in range(len(self.val)))
        return MaskSheet(self.names, [confusion_cells(*pair, len(self.names)) for pair in pairs])

    def score(self, features: SplitFeatures, head: Head) -> Scores:
        return self._sheet(features, head).scores(self.jackknife)

    def guessing(self) -> dict[Metric, float]:
        size = len(self.names)
        counts = np.zeros(size, np.int64)
        for index in range(len(self.val)):
            truth = self.val_masks.classes(index)
            counts += np.bincount(truth.ravel(), minlength=size + 1)[:size]
        return guessing_of_masks(counts)

    def findings(self, features: SplitFeatures, head: Head) -> Findings:
        """The masks are those of evenly spaced ranks, from the worst image to the best."""
        sheet = self._sheet(features, head)
        ranked = sheet.ranked()
        ranks = np.unique(np.linspace(0, len(ranked) - 1, PICTURES_SHOWN).astype(int))
        return replace(sheet.findings(), worst=[ranked[rank] for rank in ranks])

    def outputs(self) -> Outputs:
        codes = self.values.codes
        ignored = [value + COLOUR * (max(codes) >= COLOUR) for value in self.ignored]
        stated = with_ignored(self.train_masks.stated or self.val_masks.stated, ignored)
        values = list(map(stored_value, codes))
        return Outputs(self.head_task, self.names, values, stated_mask_values=stated or None)
