"""Boxes, with FCOS."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from solo.backbones.spec import Weights
from solo.batch import Batch, Output
from solo.config.blocks.views import shape_in_words
from solo.config.schema import ResolvedView
from solo.data.augment import draws
from solo.data.augment.supervised import Supervised, moved_boxes
from solo.data.augment.views import Augmented
from solo.data.sources.base import Source
from solo.data.sources.targets import Boxes
from solo.inference.dense import DenseSpec, Detections, detections
from solo.inference.predictor import Outputs
from solo.losses.fcos import fcos_loss_sums
from solo.nn.detector import Assignment, Detector, Locations
from solo.tasks.finetuning.dense import Dense
from solo.tasks.finetuning.objective import COUNT

_LABELS = "solo/labels"
_DISTANCES = "solo/distances"
_LEAST_VISIBLE = 0.3  # of a box. With less of it in the view, no answer there is right or wrong.
_USUAL_THRESHOLD = 0.5  # without validation images to choose one


@dataclass(frozen=True, eq=False)
class _WithBoxes(Supervised):
    boxes: Boxes | None = None
    assign: Assignment | None = None

    def targets(self, shown: np.ndarray, rows: np.ndarray) -> dict[str, np.ndarray]:
        labels, distances = zip(*map(self._of_one, shown.tolist(), rows[0]), strict=True)
        stacked = np.stack(labels)
        count = np.array(np.count_nonzero(stacked >= 0))
        return {_LABELS: stacked, _DISTANCES: np.stack(distances), COUNT: count}

    def _of_one(self, index: int, row: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        assert self.boxes and self.assign
        shape = self.shapes[0]
        own = self.boxes.of(index, int(row[draws.IMAGE_HEIGHT]), int(row[draws.IMAGE_WIDTH]))
        moved = moved_boxes(own.corners, row, shape)
        cut = moved.clip(0, np.tile(shape[::-1], 2))
        learned = (_area(cut) >= _LEAST_VISIBLE * _area(moved)) & ~own.is_crowd
        corners, ignored = (torch.from_numpy(cut[which]).float() for which in (learned, ~learned))
        classes = torch.from_numpy(own.classes[learned]).long()
        labels, distances = self.assign(corners, classes, ignored)
        return labels.numpy(), distances.numpy()


def _area(corners: np.ndarray) -> np.ndarray:
    return np.asarray((corners[:, 2:] - corners[:, :2]).prod(1))


class Detection(Dense):
    strides = Detector.strides
    narrow_channels = 128

    def new_spec(self, layers: list[int], channels: int, factor: int) -> DenseSpec:
        return DenseSpec(layers, channels, convs=2 * factor, max_boxes=self.options.max_boxes)

    def describe(self) -> str:
        return (
            f"detection, with an FCOS head of {self.spec.channels} channels, on the whole image at "
            f"{shape_in_words(self.shape)}"
        )

    def view_set(self, views: list[ResolvedView], train: Source) -> Augmented:
        boxes = cast(Boxes, train.targets)
        return _WithBoxes(views, self.cfg.seed, boxes=boxes, assign=Assignment(self.shape))

    def blank_targets(self, batch_size: int) -> dict[str, Tensor]:
        locations = sum(Locations.of(self.shape).per_level)
        return {
            _LABELS: torch.zeros(batch_size, locations, dtype=torch.int64),
            _DISTANCES: torch.ones(batch_size, locations, 4),
            COUNT: torch.tensor(1),
        }

    def loss(self, model: Any, batch: Batch) -> Output:
        found, feats = self.run(model, batch.views[0])
        sums = fcos_loss_sums(found, batch.extras[_LABELS], batch.extras[_DISTANCES])
        terms = self.share_of_mean(torch.stack(list(sums.values())), batch)
        return Output(terms.sum(), [feats], dict(zip(sums, terms, strict=True)))

    def answers(self, model: Any, batch: Batch) -> Iterator[Detections]:
        corners, chances = model.head.decode(self.run(model, batch.views[0])[0])
        sizes = batch.geometry.image_sizes[0].tolist() if batch.geometry else []
        for boxes, scores, (height, width) in zip(corners, chances, sizes, strict=False):
            yield detections(boxes, scores, self.spec.max_boxes, (height, width))

    def predictor(
        self, head: Weights, train: Source, names: list[str], findings: dict[str, Any]
    ) -> tuple[Weights, Outputs]:
        return head, Outputs(
            "detection",
            names,
            input_shape=list(self.shape),
            fit="whole",
            resizer="pillow",
            dense=self.spec,
            threshold=findings.get("threshold", _USUAL_THRESHOLD),
        )
