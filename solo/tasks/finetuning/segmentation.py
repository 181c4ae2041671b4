"""Masks: a class for each pixel."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from solo import distributed
from solo.backbones.spec import Weights
from solo.batch import Batch, Output
from solo.config.blocks.views import shape_in_words
from solo.config.schema import ResolvedView
from solo.data.augment import draws
from solo.data.augment.normalise import Normaliser
from solo.data.augment.supervised import Supervised, sampled_pixels
from solo.data.augment.views import Augmented
from solo.data.class_masks import ClassMasks, wrong_size
from solo.data.infer.legend import stored_value
from solo.data.sources.base import Source
from solo.inference.dense import DenseSpec
from solo.inference.predictor import Outputs
from solo.inference.tiling import segment, tiles_of
from solo.nn.mask_decoder import MaskDecoder
from solo.nn.precision import widened
from solo.tasks.finetuning.dense import Dense
from solo.tasks.finetuning.objective import COUNT

PIXELS = "solo/pixels"  # in a validation batch: a list of whole images, on the host
_MASKS = "solo/masks"
_WEIGHTS = "solo/class_weights"
_MOST_WEIGHT = 10.0  # of a rare class, over that of the largest


@dataclass(frozen=True, eq=False)
class _WithMasks(Supervised):
    source: Source | None = None
    weights: np.ndarray | None = None

    def targets(self, shown: np.ndarray, rows: np.ndarray) -> dict[str, np.ndarray]:
        assert self.source is not None and self.weights is not None
        masks = cast(ClassMasks, self.source.targets)
        views = []
        for index, row in zip(shown.tolist(), rows[0], strict=True):
            shape = tuple(row[draws.IMAGE_HEIGHT : draws.IMAGE_WIDTH + 1].astype(int).tolist())
            if shape != masks.facts[index].shape:
                raise wrong_size(self.source, index, masks.facts[index].shape, shape)
            classes = masks.classes(index, sampled_pixels(row, self.shapes[0]))
            views.append(classes.T if row[draws.TRANSPOSE] else classes)
        stacked = np.stack(views)
        labelled = np.array(np.count_nonzero(stacked < len(masks.names)))
        return {_MASKS: stacked, _WEIGHTS: self.weights, COUNT: labelled}


@dataclass(frozen=True, eq=False)
class _Points:
    masks: ClassMasks

    def __call__(self, index: int) -> np.ndarray:
        return self.masks.facts[index].points


class Segmentation(Dense):
    strides = MaskDecoder.strides
    narrow_channels = 64

    def new_spec(self, layers: list[int], channels: int, factor: int) -> DenseSpec:
        return DenseSpec(layers, channels, scale=self.options.scale)

    def describe(self) -> str:
        return (
            f"segmentation, with a decoder of {self.spec.channels} channels, on tiles of "
            f"{shape_in_words(self.shape)} at a scale of {self.spec.scale:g}"
        )

    def study(self, train: Source) -> None:
        """A class weighs by the inverse root of its area. The mean over the pixels is 1."""
        pixels = cast(ClassMasks, train.targets).totals("pixels")
        weights = np.ones(len(pixels))
        if self.options.balance_classes:
            weights = np.sqrt(pixels.max() / np.maximum(pixels, 1)).clip(max=_MOST_WEIGHT)
        self.weights = weights / np.average(weights, weights=pixels)

    def view_set(self, views: list[ResolvedView], train: Source) -> Augmented:
        points = _Points(cast(ClassMasks, train.targets))
        return _WithMasks(views, self.cfg.seed, self.spec.scale, points, train, self.weights)

    def blank_targets(self, batch_size: int) -> dict[str, Tensor]:
        masks = torch.zeros(batch_size, *self.shape, dtype=torch.int16)
        return {_MASKS: masks, _WEIGHTS: torch.ones(self.outputs), COUNT: torch.tensor(1)}

    def loss(self, model: Any, batch: Batch) -> Output:
        coarse, feats = self.run(model, batch.views[0])
        logits = F.interpolate(widened(coarse), self.shape, mode="bilinear")
        losses = F.cross_entropy(
            logits.movedim(1, -1).flatten(0, 2),  # on maps, a GPU has no deterministic form
            batch.extras[_MASKS].long().flatten(),
            batch.extras[_WEIGHTS].to(logits.dtype),
            ignore_index=self.outputs,
            reduction="none",
            label_smoothing=self.cfg.label_smoothing,
        )
        return Output(self.share_of_mean(losses.sum(), batch), [feats])

    def answers(self, model: Any, batch: Batch) -> Iterator[np.ndarray]:
        blank = batch.views[0]
        normalise = Normaliser.of(model.spec.mean, model.spec.std, blank.device, blank.dtype)
        size = self._tiles_at_a_time()
        images = batch.extras.get(PIXELS, [])

        def run(tiles: Tensor) -> Tensor:
            normalised = normalise(tiles.to(blank.device)).permute(0, 3, 1, 2)
            return widened(self.run(model, normalised)[0])

        if self.cfg.strategy == "fsdp":  # all ranks must run the network equally often
            tiles = (len(tiles_of(pixels.shape, self.spec.scale, self.shape)) for pixels in images)
            passes = sum(math.ceil(count / size) for count in tiles)
            for _ in range(max(distributed.gather_objects(passes)) - passes):
                self.run(model, blank)
        return (segment(pixels, self.spec.scale, self.shape, run, size) for pixels in images)

    def _tiles_at_a_time(self) -> int:
        """As many as a training step holds on this device."""
        optimizer = self.cfg.optimizer
        shares = distributed.world_size() * self.cfg.accumulate_grad_batches
        return optimizer.micro_batch_size or max((optimizer.global_batch_size or 1) // shares, 1)

    def predictor(
        self, head: Weights, train: Source, names: list[str], findings: dict[str, Any]
    ) -> tuple[Weights, Outputs]:
        masks = cast(ClassMasks, train.targets)
        return head, Outputs(
            "segmentation",
            names,
            mask_values=list(map(stored_value, masks.codes)),
            input_shape=list(self.shape),
            fit="whole",
            resizer="pillow",
            dense=self.spec,
            stated_mask_values=masks.stated_values or None,
        )
