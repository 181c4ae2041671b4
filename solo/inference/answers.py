"""Applying any PREDICTOR to a collection, for `solo predict` and for `solo evaluate`."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solo import run_files, storage
from solo.backbones.store import Model
from solo.config.blocks.views import shape_in_words
from solo.data import prefetch
from solo.data.augment.normalise import Normaliser
from solo.data.decode.decoder import Decoder, UnreadableImage
from solo.data.sources.base import Source
from solo.errors import ConfigError, DataError, log, out_of_memory_as_error
from solo.inference import patch_features, sharing, tiling
from solo.inference.dense import DenseSpec, Detections, detections
from solo.inference.features import Extractor, Results, Work
from solo.inference.pixel_probabilities import probabilities_in
from solo.inference.predictor import Outputs, Predictor, read_predictor, refuse_unfinished
from solo.inference.sharing import Positions

# (K,) logits or numbers, an H×W array of class numbers, or boxes.
Answer = np.ndarray | Detections
FileOf = Callable[[int], Path]  # from an image's position

_PIXELS_IN_A_BATCH = 1 << 20  # of one image's tiles, by default
_FAR = 1.75  # times training's image side, or its inverse
_MOSTLY = 0.75  # of the images, since those of training may have had many sizes too
_ENOUGH_SEEN = 32  # images, for a warning before the others are seen


@dataclass(frozen=True)
class OpenPredictor:
    """A head and the extractor that feeds it. `open_predictor` makes one."""

    predictor: Predictor
    extractor: Extractor
    trained_side: int | None = None  # the median shorter side of its images, if that matters

    @property
    def outputs(self) -> Outputs:
        return self.predictor.outputs

    @property
    def decoder(self) -> Decoder:
        """Reads an image as the model does. `answers` may settle its value range."""
        return self.extractor.pipeline.decoder

    def answers(
        self, source: Source, title: str, probabilities: FileOf | None = None
    ) -> Iterator[tuple[int, Answer]]:
        """Each readable image's position and answer, in order, from all of the command's devices.

        Boxes are all that mAP counts, whatever `outputs.threshold`. As `Extractor.batches`, it
        warns of unreadable images at the end, and raises if there was no other.

        Args:
            title: what messages call `source`.
            probabilities: for masks, the local .npy file that gets those of an image's pixels.
        """
        if self.outputs.dense:
            return self._watching_sizes(self._dense(source, title, probabilities), source, title)
        if self.outputs.task == "segmentation":
            return self._masks_of_probe(source, title, probabilities)
        return self._vectors(source, title)

    def _vectors(self, source: Source, title: str) -> Iterator[tuple[int, Answer]]:
        head = self.predictor.head
        for batch in self.extractor.batches(source, title):
            rows = head(batch.pooled) if head else batch.pooled
            yield from zip(batch.indexes.tolist(), rows.detach().numpy(), strict=True)

    def _masks_of_probe(
        self, source: Source, title: str, probabilities: FileOf | None
    ) -> Iterator[tuple[int, Answer]]:
        assert self.predictor.head
        for index, patches in patch_features.patch_grids(self.extractor, source, title):
            shape = source.read(index, self.decoder).shape
            logits = self.predictor.head(patches).permute(2, 0, 1).contiguous()
            with probabilities_in(probabilities(index) if probabilities else None, shape) as watch:
                mask = tiling.mask_of(logits, shape, watch)
            yield index, mask

    def _dense(
        self, source: Source, title: str, probabilities: FileOf | None
    ) -> Iterator[tuple[int, Answer]]:
        extractor, spec = self.extractor, self.outputs.dense
        assert spec
        extractor.examine(source, title)
        work: Work
        if self.outputs.task == "segmentation":
            tile = shape_in_words(extractor.spec.size)
            extractor.announce(f"tiles of {tile}, at a scale of {spec.scale:g}")
            work, together = functools.partial(_masks, source, spec, probabilities), 1
        else:
            extractor.announce()
            work, together = functools.partial(_boxes, source, spec), extractor.batch_size
        members = extractor.team_for(len(source))
        runs = sharing.runs_of(source, together)
        if probabilities and not members.is_one_node:  # the others cannot write the files
            results = work(extractor, runs)
        else:
            tasks = sharing.tasks_of(source, runs, together, members)
            results = extractor.spread(work, tasks, source)
        with contextlib.closing(extractor.counted(results, source, title, len(source))) as counted:
            for result in counted:
                yield from result.answers

    def _watching_sizes(
        self, answers: Iterator[tuple[int, Answer]], source: Source, title: str
    ) -> Iterator[tuple[int, Answer]]:
        """Warn once most of the images so far are much larger or smaller than training's."""
        trained = self.trained_side
        far = []
        for seen, (index, answer) in enumerate(answers, 1):
            side = min(answer.shape[:2])
            if trained and not 1 / _FAR < side / trained < _FAR:
                far.append(side)
                if len(far) >= _MOSTLY * max(seen, min(len(source), _ENOUGH_SEEN)):
                    log.warning(self._about_sizes(title, int(np.median(far)), trained))
                    trained = None
            yield index, answer

    def _about_sizes(self, title: str, side: int, trained: int) -> str:
        assert self.outputs.dense
        found = (
            f"Images in {title} have about {side:,} px on their shorter side, and those on which "
            f"{self.extractor.name} was trained had {trained:,}."
        )
        if self.outputs.task == "detection":
            return (
                f"{found} It sees each image whole, so objects must fill about as much of it as "
                "they did then. If these show a wider field, cut them into parts."
            )
        scale = self.outputs.dense.scale
        return (
            f"{found} If they show as much at another resolution, give `solo predict` --scale "
            f"{scale * trained / side:.3g}. If things are as many pixels wide as they were then, "
            f"--scale {scale:g} is right, and is what it does now."
        )


def predictor_folder(model: Model) -> Model:
    """The --out of `solo evaluate` stands for its best/."""
    best = storage.as_path(model) / "best"
    return best if storage.is_folder(best) else model


def open_predictor(
    model: Model, *, scale: float | None = None, min_confidence: float | None = None, **options: Any
) -> OpenPredictor:
    """Load a PREDICTOR, which is then fed as it was for its head.

    Args:
        model: best/ of `solo evaluate`, a finished run of `solo finetune` or `solo linear`, or
            the export of one.
        scale, min_confidence: as for `solo.predict`.
        options: those of `Extractor`, but for `layer`.
    """
    folder = predictor_folder(model)
    loaded = read_predictor(folder, backbone=options.get("backbone"))
    if loaded is None:
        raise _no_predictor(model)
    if options.get("layer") is not None:
        raise ConfigError("A predictor reads the layer on which it was fitted. Leave out `layer`.")
    outputs = loaded.outputs.adjusted(scale, min_confidence)
    options = outputs.input_options(options) | {"layer": outputs.layer, "shares_value_range": False}
    extractor = Extractor(folder, **options)
    side = None
    if loaded.classifier:  # it maps images to logits itself
        extractor = extractor.replaced(loaded.classifier)
    elif loaded.network:
        loaded.network.backbone = extractor.net
        extractor = extractor.replaced(loaded.network)
        if outputs.task == "segmentation" and options.get("batch_size") is None:
            extractor.batch_size = -(-_PIXELS_IN_A_BATCH // int(np.prod(options["size"])))
        if scale is None:
            side = run_files.read_summary(storage.as_path(folder)).get("image_side")
    return OpenPredictor(replace(loaded, outputs=outputs), extractor, side)


def _no_predictor(model: Model) -> DataError:
    path = storage.as_path(model)
    if storage.is_folder(path):
        refuse_unfinished(path)
    fault = "has no head to predict with" if storage.exists(path) else "is no file or folder"
    return DataError(
        f"{model} {fault}. Give the folder of a finished run of `solo finetune` or `solo linear`, "
        "or the folder best/ that `solo evaluate` writes into its --out."
    )


def _masks(
    source: Source,
    spec: DenseSpec,
    probabilities: FileOf | None,
    extractor: Extractor,
    runs: Iterable[Positions],
) -> Results:
    """A result for each image, in this process. It holds one image at a time."""
    pipeline = extractor.pipeline
    pipeline.skipped.clear()
    normalise = Normaliser.of(pipeline.mean, pipeline.std, extractor.device, pipeline.dtype)

    def mask_of(index: int) -> np.ndarray:
        def run(tiles: Tensor) -> Tensor:
            with torch.no_grad(), extractor.autocast():
                logits = extractor.net(normalise(pipeline.send(tiles)).permute(0, 3, 1, 2)).float()
            if not logits.isfinite().all():
                raise extractor.not_finite(source.name(index), "answers")
            return logits

        pixels = source.read(index, pipeline.decoder)
        tile, file = extractor.spec.input_shape, probabilities(index) if probabilities else None
        with probabilities_in(file, pixels.shape) as watch:
            return tiling.segment(pixels, spec.scale, tile, run, extractor.batch_size, watch)

    with out_of_memory_as_error(lambda _: _memory_remedy(extractor, "tiles")):
        for positions in runs:
            with contextlib.closing(prefetch.each(source, sharing.as_array(positions))) as indexes:
                for index in indexes:
                    answers = []
                    try:
                        answers = [(index, mask_of(index))]
                    except UnreadableImage as error:
                        pipeline.skipped[error.name] = error.reason
                    asked = np.array([index])
                    result = extractor.account(source, asked, asked[: len(answers)])
                    yield result._replace(answers=answers)


def _boxes(
    source: Source, spec: DenseSpec, extractor: Extractor, runs: Iterable[Positions]
) -> Results:
    """A result for each batch, in this process."""

    @torch.no_grad()
    def boxes_of(found: np.ndarray, images: Tensor, sizes: Any) -> Iterator[tuple[int, Detections]]:
        with extractor.autocast():
            corners, chances = extractor.net(images)
        for index, *own, shape in zip(
            found.tolist(), corners, chances, sizes.tolist(), strict=True
        ):
            if not all(values.isfinite().all() for values in own):
                raise extractor.not_finite(source.name(index), "answers")
            yield index, detections(own[0], own[1], spec.max_boxes, tuple(shape))

    extractor.pipeline.skipped.clear()
    with (
        out_of_memory_as_error(lambda _: _memory_remedy(extractor, "images")),
        contextlib.closing(extractor.loaded(source, runs, with_sizes=True)) as batches,
    ):
        for asked, found, images, sizes in batches:
            answers = list(boxes_of(found, images, sizes)) if len(found) else []
            yield extractor.account(source, asked, found)._replace(answers=answers)


def _memory_remedy(extractor: Extractor, items: str) -> str:
    size = shape_in_words(extractor.spec.size)
    return f" with {extractor.batch_size} {items} of {size} at a time. Lower --batch-size."
