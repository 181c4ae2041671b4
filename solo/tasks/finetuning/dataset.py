"""Fine-tuning's training and validation images, each of which has a target."""

import contextlib
import hashlib
from dataclasses import replace
from typing import Any, cast

import numpy as np

from solo import rng
from solo.config.auto import DatasetStats, TargetStats
from solo.config.fields import AUTO
from solo.config.schema import Config
from solo.data import labelled, prefetch
from solo.data.class_masks import ClassMasks, with_classes
from solo.data.dataset import (
    Dataset,
    Given,
    decoder_for,
    held_out,
    image_stats,
    images_in_use,
    is_published_split,
    match_classes,
    open_sources,
    val_key,
)
from solo.data.decode.decoder import Decoder, UnreadableImage
from solo.data.guard import Guard
from solo.data.infer.description import some
from solo.data.mixture import check_weights
from solo.data.sources.base import Source
from solo.data.sources.targets import Boxes, MultiLabels, Numbers
from solo.errors import ConfigError, DataError
from solo.plan.finetuning import max_boxes

_TRAIN = "data.train_path"
_IMAGES_MEASURED = 256  # for their sizes, and those of their boxes


def open_labelled(cfg: Config, given: Given) -> Dataset:
    """With any targets but classes, every image has the label 0 and there are no classes."""
    check_weights(cfg)
    train, val = open_sources(cfg, given, True, labelled.KINDS.get(cfg.task, AUTO))
    guard = Guard(_TRAIN, val_key(cfg, given))
    sides = {_TRAIN: train} if val is None else {_TRAIN: train, guard.val_key: val}
    task = _settle_task(cfg, sides, guard)
    train, val = _separated(cfg, task, sides, guard)
    sides = {_TRAIN: train} if val is None else {_TRAIN: train, guard.val_key: val}
    if task == "segmentation":
        for note in with_classes(sides).notes:
            guard.warn(note)
    for source in sides.values() if task != "classes" else ():
        source.labels = np.zeros(len(source), np.int32)
        source.classes = []
    names = cast(Any, train.targets).names if train.targets else train.classes
    _check_classes(task, names, sides, guard)
    if cfg.data.num_classes not in (None, len(names)):
        raise ConfigError(
            f"data.num_classes is {cfg.data.num_classes}, but there are {len(names)} classes. "
            "Leave the key out: it is found from the data."
        )
    stats = replace(
        image_stats(cfg, train),
        num_classes=len(names),
        num_images=len(train),
        targets=_measured(task, names, train, decoder_for(cfg)),
    )
    _warn_of_many_boxes(cfg, stats, sides, guard)
    dataset = Dataset(train, val, stats, guard=guard, target_digests=_digests(train))
    dataset.val_target_digest = next(iter(_digests(val).values()), None) if val else None
    return dataset


def _settle_task(cfg: Config, sides: dict[str, Source], guard: Guard) -> Any:
    """The task, for which each side is left with the right kind of targets."""
    kind = labelled.KINDS.get(cfg.task) or labelled.kind_of(sides[_TRAIN], _TRAIN)
    [task] = [name for name, its_kind in labelled.KINDS.items() if its_kind == kind]
    for key, source in sides.items():
        labelled.prefer(source, kind)
        if (found := labelled.kind_of(source, key)) != kind:
            raise DataError(f"The task {task} needs {kind}, but {key} has {found}.")
        if kind == "masks" and cfg.data.empty_labels == AUTO:
            labelled.refuse_classes_without_masks(source, key)
        if key == _TRAIN or cfg.data.val_path:
            guard.warnings += source.description.warnings(key)
    return task


def _separated(
    cfg: Config, task: str, sides: dict[str, Source], guard: Guard
) -> tuple[Source, Source | None]:
    """The images with a target, and none on both sides."""
    train, val = sides[_TRAIN], sides.get(guard.val_key)
    if val and task == "classes":
        match_classes(val, train, guard.val_key, _TRAIN)
    elif val:
        labelled.match_names(train, val, _TRAIN, guard.val_key)
    train = labelled.with_targets(train, _TRAIN)
    if task != "classes":  # any classes beside the targets only spread the held-out images
        train.labels = np.maximum(train.labels, 0)
        train.classes = train.classes or [""]
    if cfg.data.val_fraction:
        train, val = held_out(train, cfg.data.val_fraction)
    elif val:
        val = labelled.with_targets(val, guard.val_key)
        train = train if is_published_split(cfg, train) else guard.without_shared(train, val)
    if val is None and cfg.check_val_every_n_epoch:
        raise ConfigError(
            "Fine-tuning needs validation images. Give data.val_path, or hold some out with "
            "data.val_fraction=0.2. To train without any score, set check_val_every_n_epoch=0."
        )
    return images_in_use(train, cfg, labelled_only=True), val


def _check_classes(task: str, names: list[str], sides: dict[str, Source], guard: Guard) -> None:
    """Refuse targets from which nothing can be learned, and name what a side lacks."""
    for key, source in sides.items():
        is_present = _presence(source, len(names))
        needs_two = key == _TRAIN and task in ("classes", "segmentation")
        if is_present.sum() < 1 + needs_two:
            what = {"regression": "a target that varies", "detection": "a box"}.get(task, "a label")
            raise DataError(f"{key} needs {'two classes or more' if needs_two else what}.")
        if not is_present.all():
            lacking = some(names[number] for number in np.flatnonzero(~is_present))
            lack = "only one value of" if task == "regression" else "no example of"
            effect = "it cannot be learned" if key == _TRAIN else "the scores say little of it"
            guard.warn(f"{key} has {lack} {lacking}, so {effect}.")


def _warn_of_many_boxes(
    cfg: Config, stats: DatasetStats, sides: dict[str, Source], guard: Guard
) -> None:
    for key, source in sides.items():
        if isinstance(source.targets, Boxes) and stats.targets:
            most, limit = int(source.targets.counts.max()), max_boxes(cfg, stats.targets)
            if most > limit:
                guard.warn(
                    f"An image of {key} has {most} boxes, and at most {limit} are predicted. Raise "
                    "method_kwargs.max_boxes."
                )


def _presence(source: Source, count: int) -> np.ndarray:
    targets = source.targets
    if isinstance(targets, ClassMasks):
        return targets.totals("pixels") > 0
    if isinstance(targets, Boxes):
        rows = targets.rows()
        return np.isin(np.arange(count), targets.classes[rows][~targets.is_crowd[rows]])
    if isinstance(targets, MultiLabels):
        return np.asarray((targets.values == 1).any(0))
    if isinstance(targets, Numbers):
        return np.asarray(np.ptp(targets.values, axis=0) > 0)
    return np.isin(np.arange(count), source.labels)


def _measured(task: Any, names: list[str], train: Source, decoder: Decoder) -> TargetStats:
    targets = train.targets
    if isinstance(targets, ClassMasks):
        shape = _median([facts.shape for facts in targets.facts])
        pixels, border = targets.totals("pixels"), targets.totals("border")
        thickness = 2 * pixels[pixels > 0] / border[pixels > 0].clip(min=1)
        return TargetStats(task, names, shape, float(thickness.min()))
    if not isinstance(targets, Boxes):
        return TargetStats(task, names, (1, 1))
    shapes = _some_shapes(train, decoder)
    shape = _median(list(shapes.values()) or [(1, 1)])
    sides: dict[int, list[float]] = {}
    for index, (height, width) in shapes.items():
        own = targets.of(index, height, width)
        areas = (
            (own.corners[:, 2:] - own.corners[:, :2]).prod(1) * np.prod(shape) / (height * width)
        )
        for number, area in zip(own.classes.tolist(), areas.tolist(), strict=True):
            sides.setdefault(number, []).append(area**0.5)
    smallest = min((float(np.median(each)) for each in sides.values()), default=None)
    return TargetStats(task, names, shape, smallest, int(targets.counts.max()))


def _some_shapes(source: Source, decoder: Decoder) -> dict[int, tuple[int, ...]]:
    shapes = {}
    sample = rng.permutation_slice(rng.key("shapes"), len(source), 0, _IMAGES_MEASURED)
    for index in prefetch.each(source, sample):
        with contextlib.suppress(UnreadableImage):
            picture = source.open(index, decoder)
            pixels, reduction = picture.decode(8)
            shapes[index] = (picture.height, picture.width) if reduction > 1 else pixels.shape[:2]
    return shapes


def _median(shapes: list[tuple[int, ...]]) -> tuple[int, int]:
    height, width = np.median(shapes, axis=0).astype(int).tolist()
    return height, width


def _digests(train: Source) -> dict[str, str]:
    """So that a run neither resumes nor counts as finished once its targets have changed."""
    targets = train.targets
    if isinstance(targets, ClassMasks):
        return {"data.masks": targets.digest()}
    if targets is None:
        return {}
    if isinstance(targets, Boxes):
        rows = targets.rows()
        arrays = [
            targets.counts,
            targets.corners[rows],
            targets.classes[rows],
            targets.is_crowd[rows],
        ]
    else:
        arrays = [cast(MultiLabels | Numbers, targets).values]
    digest = hashlib.sha256(repr(cast(Any, targets).names).encode())
    for array in arrays:
        digest.update(array.astype("<f8").tobytes())
    key = "data.boxes" if isinstance(targets, Boxes) else "data.label_column"
    return {key: digest.hexdigest()[:16]}
