"""The defaults of `solo finetune`, which follow from the targets."""

import copy
import math
import re

from solo.config.auto import (
    LARGE_SIDE,
    REFERENCE_BATCH,
    DatasetStats,
    TargetStats,
    lr_scaling,
    rounded,
    view_pixels,
)
from solo.config.blocks.optimizer import optimizer_family
from solo.config.blocks.views import Shape, View, as_shape, as_size
from solo.config.command import is_stated
from solo.config.fields import AUTO
from solo.config.schema import Config
from solo.errors import log

SMALLEST_BATCH = 8
_DENSE = ("segmentation", "detection")
_STEPS_IN_AN_EPOCH = 128  # the batch doubles as long as an epoch keeps this many
_FEWEST_STEPS = 500
_FEWEST_EPOCHS = 10
_MOST_EPOCHS = 200
_PASSES_OVER_PIXELS = 3  # for masks, where a view is only a part of its image
_VALIDATIONS = 4
_STEPS_BETWEEN_CHECKPOINTS = 100

_FRESH_LR = 1e-2  # of Adam for new layers, at the reference batch size
_PRETRAINED_SHARE = 1 / 30  # of that, for weights of DINOv2's size
_WITHOUT_BATCHNORM = 4  # times less. At the full share, a ViT loses what it had learned.
_WITH_BATCHNORM = 4  # times both, under a linear head
_FEW_IMAGES = 250  # which a backbone would learn by heart at the higher rate

_SMALLEST_BOX = 20  # pixels of the input, for the smallest class's median box
_THINNEST_REGION = 12  # likewise
_LARGEST_TILE = 512
_MOST_PIXELS = 800 * 1333  # of a detector's input, as in the COCO papers
_OFTEN_MISSED = 12  # pixels. A box is found from the cells of 8 px whose centres it holds.
_USUAL_BOXES = 100
_DENSE_CROP_SCALE = 0.6
_HAS_A_SIDE = re.compile(r"(?<![a-z])([Ll]eft|[Rr]ight)(?![a-z])|(?<=[a-z])(Left|Right)|LEFT|RIGHT")


def fit_to_targets(cfg: Config, stats: DatasetStats, start: Shape, patch: int | None) -> Config:
    """A copy of `cfg` with its task, view, batch size and length.

    Args:
        start: the input size of the starting weights.
        patch: a ViT's patch size.
    """
    cfg = copy.deepcopy(cfg)
    targets = stats.targets or TargetStats("classes", [], (stats.side, stats.side))
    if cfg.task == AUTO:
        cfg.task = targets.task
    view = cfg.augmentations[0]
    options = cfg.method_kwargs
    if cfg.task == "segmentation":
        if view.crop_size == AUTO:
            view.crop_size = _tile(targets.shape, start, patch)
        if options.scale == AUTO:
            options.scale = _scale(targets, as_shape(view.crop_size))
    elif cfg.task == "detection":
        if view.crop_size == AUTO:
            view.crop_size = _detector_input(targets, patch)
        options.max_boxes = max_boxes(cfg, targets)
        _warn_of_small_boxes(targets, as_shape(view.crop_size))
    if cfg.task in _DENSE and cfg.data.fit == AUTO:
        cfg.data.fit = "whole"
    _fit_augmentations(cfg, view, targets)
    if stats.targets:
        _fit_batch_size(cfg, stats.num_images)
    _fit_length(cfg, max(stats.num_images, 1), targets)
    return cfg


def fit_learning_rates(
    cfg: Config, batch: int, images: int, is_pretrained: bool, batch_norm: bool
) -> None:
    """The backbone's and the head's, with Adam. Other optimizers have the usual rule, for both.

    Args:
        batch_norm: whether the backbone normalises each batch, and so stands higher rates.
    """
    optimizer = cfg.optimizer
    if "adam" not in optimizer_family(optimizer.name):
        return
    fresh = _FRESH_LR * math.sqrt(batch / REFERENCE_BATCH)
    peak = fresh * (_PRETRAINED_SHARE if is_pretrained else 1)
    if is_pretrained and not batch_norm:
        peak /= _WITHOUT_BATCHNORM
    elif is_pretrained and cfg.task not in _DENSE:
        fresh *= _WITH_BATCHNORM
        peak *= min(max(images / _FEW_IMAGES, 1), _WITH_BATCHNORM)
    if optimizer.lr == AUTO:
        optimizer.lr = float(f"{peak / lr_scaling(cfg, batch):.3g}")
        if not is_stated(cfg, "optimizer.relative_lr"):  # Adam's steps ignore the weights' size
            optimizer.relative_lr = is_pretrained
    if cfg.method_kwargs.head_lr == AUTO:
        peak = max(fresh, float(optimizer.lr) * lr_scaling(cfg, batch))
        cfg.method_kwargs.head_lr = float(f"{peak:.3g}")


def max_boxes(cfg: Config, targets: TargetStats) -> int:
    asked = cfg.method_kwargs.max_boxes
    return max(_USUAL_BOXES, 2 * targets.most_boxes) if asked == AUTO else int(asked)


def _tile(image: Shape, start: Shape, patch: int | None) -> int:
    side = max(min(*start, _LARGEST_TILE), min(*image, LARGE_SIDE))
    return rounded(side, patch)


def _scale(targets: TargetStats, tile: Shape) -> float:
    """As small as the thinnest class allows, as long as the median image still fills a tile."""
    needed = min(_THINNEST_REGION / (targets.object_size or _THINNEST_REGION), 1)
    filling = max(side / length for side, length in zip(tile, targets.shape, strict=True))
    return float(f"{max(needed, filling):.3g}")


def _detector_input(targets: TargetStats, patch: int | None) -> int | Shape:
    """The median image, as small as the smallest class allows."""
    height, width = targets.shape
    factor = min(_SMALLEST_BOX / (targets.object_size or _SMALLEST_BOX), 1)
    factor = max(factor, LARGE_SIDE / min(height, width))
    factor = min(factor, math.sqrt(_MOST_PIXELS / (height * width)))
    return as_size((rounded(height * factor, patch or 32), rounded(width * factor, patch or 32)))


def _warn_of_small_boxes(targets: TargetStats, view: Shape) -> None:
    side = (targets.object_size or math.inf) * math.sqrt(math.prod(view) / math.prod(targets.shape))
    if side < _OFTEN_MISSED:
        log.warning(
            f"At the input size of {list(view)} px, the smallest class's boxes are about "
            f"{side:.0f} px across, and those below {_OFTEN_MISSED} px are often missed. Raise "
            "augmentations.0.crop_size, or cut the images into parts."
        )


def _fit_augmentations(cfg: Config, view: View, targets: TargetStats) -> None:
    """Leave out what may change the answer. A crop may miss the defect that a label names, and a
    number may be an angle or a colour."""
    if view.rrc.crop_min_scale == AUTO:
        smallest = _DENSE_CROP_SCALE if cfg.task in _DENSE else 1.0
        view.rrc.crop_min_scale = min(smallest, view.rrc.crop_max_scale)
    is_number = cfg.task == "regression"
    has_sides = any(map(_HAS_A_SIDE.search, targets.names))
    if (is_number or has_sides) and not is_stated(cfg, "augmentations.0.horizontal_flip.prob"):
        view.horizontal_flip.prob = 0.0
    if is_number and not is_stated(cfg, "augmentations.0.color_jitter.prob"):
        view.color_jitter.prob = 0.0


def _fit_batch_size(cfg: Config, images: int) -> None:
    """A power of two that depends on the images alone, and not on the number of devices."""
    key = "optimizer.global_batch_size"
    if cfg.optimizer.global_batch_size != SMALLEST_BATCH or is_stated(cfg, key):
        return
    largest = 16 if cfg.task in _DENSE else 64
    size = min(max(images // _STEPS_IN_AN_EPOCH, SMALLEST_BATCH), largest, images)
    cfg.optimizer.global_batch_size = 1 << (size.bit_length() - 1)


def _fit_length(cfg: Config, images: int, targets: TargetStats) -> None:
    batch = cfg.optimizer.global_batch_size or SMALLEST_BATCH
    per_epoch = max(images // batch, 1)
    if cfg.max_steps is None and cfg.max_epochs is None:
        epochs = min(max(math.ceil(_FEWEST_STEPS / per_epoch), _FEWEST_EPOCHS), _MOST_EPOCHS)
        if cfg.task == "segmentation":
            pixels = math.prod(targets.shape) * cfg.method_kwargs.scale**2
            tiles = pixels / view_pixels(cfg.augmentations)
            epochs = max(epochs, math.ceil(_PASSES_OVER_PIXELS * tiles))
        cfg.max_epochs = epochs
    epochs = math.ceil(cfg.max_steps / per_epoch) if cfg.max_steps else cfg.max_epochs or 1
    if not is_stated(cfg, "check_val_every_n_epoch"):
        cfg.check_val_every_n_epoch = math.ceil(epochs / _VALIDATIONS)
    if not is_stated(cfg, "checkpoint.frequency"):
        cfg.checkpoint.frequency = math.ceil(_STEPS_BETWEEN_CHECKPOINTS / per_epoch)
