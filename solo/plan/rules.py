"""What each `auto` stands for, given the statistics of the images and the length of the run."""

import copy
import math
from dataclasses import replace
from typing import Literal

from solo.config.auto import (
    LARGE_SIDE,
    LONG_ASPECT,
    REFERENCE_BATCH,
    SMALL_SIDE,
    SMALLEST_VIEW,
    DatasetStats,
    RunLength,
    lr_scaling,
    patch_size,
    rounded,
)
from solo.config.blocks.optimizer import optimizer_family
from solo.config.blocks.views import Shape, as_shape, as_size
from solo.config.checks import check
from solo.config.fields import AUTO
from solo.config.schema import Config, Data, View
from solo.config.tasks import trains_classifier

WIDE = 384  # features of a ViT-Small
CONTINUED_LR = 0.1  # of the learning rate for fresh weights
_SGD_WITHOUT_BATCHNORM = 0.2  # a further factor, where no layer normalises by the batch
LR_GRID = (0.1, 0.3, 1, 3, 10, 30, 100)  # times a linear evaluation's automatic learning rate
# From fresh weights, Muon gains most with a learning rate and a weight decay that suit the length.
_MUON_LONG_RUN = 24_000  # steps, below which its rate is AdamW's times the root of the shortfall
_MUON_MOST_BOOST = 15
_MUON_DECAY = 4.5  # peak learning rate × weight decay × steps
_ADAMS = ("adam", "adamw")
_WEIGHT_DECAY = {"adamw": 0.05, "adam": 1e-6, "sgd": 1e-4, "lars": 1e-6}


def fit_to_images(
    cfg: Config,
    stats: DatasetStats,
    input_size: int | Shape | None = None,
    patch: int | None = None,
) -> Config:
    """A copy of `cfg` with its views, normalisation and number of classes filled in.

    `input_size` and `patch` are those of the starting weights.
    """
    cfg = copy.deepcopy(cfg)
    _fit_data(cfg.data, stats)
    if stats.own_views:
        cfg.augmentations = copy.deepcopy(stats.own_views)
        cfg.view_schedule = []
    asked_size = _asked_size(cfg) or input_size
    _fit_patches(cfg, min(as_shape(asked_size or stats.side)))
    patch = patch or patch_size(cfg.backbone.name, cfg.backbone.kwargs)
    size = asked_size or rounded(min(max(stats.side, SMALLEST_VIEW), LARGE_SIDE), patch)
    for view in cfg.augmentations:
        _fit_view(view, as_shape(size), patch)
        _fit_fallback(view, stats)
    check(cfg)
    cfg.knn_eval.enabled |= stats.only_knn and not cfg.backbone.mixes_weights  # a mix has its own
    return cfg


def _fit_data(data: Data, stats: DatasetStats) -> None:
    if data.channels == AUTO:
        data.channels = len(stats.mean)
    channels = int(data.channels)
    if channels != len(stats.mean):  # they are of images that were not looked at
        stats = replace(stats, mean=[0.5] * channels, std=[0.25] * channels)
    if data.mean == AUTO:
        data.mean = list(stats.mean)
    if data.std == AUTO:
        data.std = list(stats.std)
    if data.value_range == AUTO:
        data.value_range = None  # the measured mean and std take care of the scale
    if data.nodata == AUTO:
        data.nodata = "detect" if stats.deep or stats.gaps else None
    if data.fit == AUTO:
        data.fit = default_fit(data)
    if data.no_labels:
        data.num_classes = 0
    elif data.num_classes is None:
        data.num_classes = stats.num_classes


def default_fit(data: Data) -> Literal["center", "whole"]:
    """Published results on the known data sets are of the centre."""
    return "whole" if data.dataset == "custom" else "center"


def _asked_size(cfg: Config) -> int | Shape | None:
    """The size of the global views, if the config states it."""
    for view in cfg.augmentations:
        if view.relative_size == 1 and view.crop_size != AUTO:
            return view.crop_size
    built_for = cfg.backbone.kwargs.get("img_size")
    if isinstance(built_for, list) and [type(side) for side in built_for] == [int, int]:
        return built_for[0], built_for[1]
    return built_for if isinstance(built_for, int) else None


def _fit_fallback(view: View, stats: DatasetStats) -> None:
    if view.rrc.fallback == AUTO and view.crop_size != AUTO:
        height, width = as_shape(view.crop_size)
        ratios = [aspect * height / width for aspect in stats.aspects]
        is_long = any(round(max(ratio, 1 / ratio), 2) > LONG_ASPECT for ratio in ratios)
        view.rrc.fallback = "random" if is_long else "center"


def _fit_view(view: View, shape: Shape, patch: int | None) -> None:
    """`shape` is that of the global views."""
    side = math.sqrt(math.prod(shape))
    if view.crop_size == AUTO:
        if view.relative_size < 1:
            height, width = (rounded(length * view.relative_size, patch or 8) for length in shape)
            shape = (height, width)
        view.crop_size = as_size(shape)
    if view.num_crops == AUTO:
        view.num_crops = 2 if side <= SMALL_SIDE else view.count
    if view.rrc.crop_min_scale == AUTO:
        lowest = 0.3 if side <= SMALL_SIDE else 0.08
        view.rrc.crop_min_scale = min(lowest, view.rrc.crop_max_scale)
    blur = view.gaussian_blur
    if blur.max_sigma == AUTO:
        blur.max_sigma = max(round(2.0 * side / LARGE_SIDE, 2), blur.min_sigma)


def _fit_patches(cfg: Config, side: int) -> None:
    """The counterpart of the CIFAR stem: patches of 16 px would cut a small image into four."""
    backbone = cfg.backbone
    unsized = backbone.name in ("vit_tiny", "vit_small", "vit_base", "vit_large")
    if unsized and backbone.stem == AUTO and not backbone.weights and side <= SMALL_SIDE:
        backbone.kwargs.setdefault("patch_size", 4 if side <= 40 else 8)


def fit_to_length(
    cfg: Config,
    length: RunLength,
    batch_norm: bool,
    width: int = WIDE,
) -> Config:
    """A copy of `cfg` with its learning rates, weight decay and EMA momentum filled in.

    `batch_norm` says whether the backbone has it: such networks stand higher learning rates. So do
    others whose `width`, the number of their features, is small.
    """
    cfg = copy.deepcopy(cfg)
    optimizer = cfg.optimizer
    family = optimizer_family(optimizer.name)
    optimizer.batch_size = None
    optimizer.global_batch_size = length.global_batch_size
    if optimizer.lr == AUTO:
        optimizer.lr = _base_learning_rate(cfg, length, batch_norm, width)
    if optimizer.lr_grid == AUTO:
        optimizer.lr_grid = [_three_digits(factor * float(optimizer.lr)) for factor in LR_GRID]
    if isinstance(optimizer.lr_grid, list) and optimizer.lr not in optimizer.lr_grid:
        optimizer.lr = optimizer.lr_grid[0]
    if optimizer.classifier_lr == AUTO:
        optimizer.classifier_lr = 1e-2 if family in _ADAMS else 0.1
    if optimizer.weight_decay == AUTO:
        usual = _WEIGHT_DECAY[family]
        if _is_fresh_muon(cfg) and optimizer.lr:
            peak = float(optimizer.lr) * lr_scaling(cfg, length.global_batch_size)
            usual = _three_digits(min(max(_MUON_DECAY / (peak * length.total_steps), usual), 1))
        is_probe = trains_classifier(cfg.method) and not cfg.finetune
        optimizer.weight_decay = 0.0 if is_probe else usual
    if optimizer.exclude_bias_n_norm_wd == AUTO:
        optimizer.exclude_bias_n_norm_wd = family == "adamw"
    if cfg.momentum and cfg.momentum.base_tau == AUTO:
        # An EMA teacher averages over about 1 / (1 - tau) steps.
        tau = 1 - cfg.method_class.needs.teacher_turnovers / length.total_steps
        tau = min(max(tau, 0.7), 0.996)
        cfg.momentum.base_tau = min(round(tau, 4), cfg.momentum.final_tau)
    return cfg


def _is_fresh_muon(cfg: Config) -> bool:
    return cfg.optimizer.name == "muon" and not cfg.backbone.weights


def _base_learning_rate(cfg: Config, length: RunLength, batch_norm: bool, width: int) -> float:
    batch = length.global_batch_size
    family = optimizer_family(cfg.optimizer.name)
    if family in _ADAMS:
        usual = 4e-3 if batch_norm else 7e-4 * min(max(WIDE / width, 1), 4)
        if cfg.backbone.weights:
            usual *= CONTINUED_LR
        if _is_fresh_muon(cfg):
            usual *= min(max(math.sqrt(_MUON_LONG_RUN / length.total_steps), 1), _MUON_MOST_BOOST)
        if trains_classifier(cfg.method):
            usual = 5e-4 if cfg.finetune else 1e-2
        # Adam's best learning rate grows with the root of the batch, whichever scaling is chosen.
        lr = usual * (cfg.method_class.needs.rate * math.sqrt(batch / REFERENCE_BATCH))
    else:
        usual = {"sgd": 0.1, "lars": 1.0}[family]
        if cfg.backbone.weights and not trains_classifier(cfg.method):
            usual *= CONTINUED_LR
            if family == "sgd" and not batch_norm:
                usual *= _SGD_WITHOUT_BATCHNORM
        lr = usual * batch / REFERENCE_BATCH
    return _three_digits(lr / lr_scaling(cfg, batch))


def _three_digits(value: float) -> float:
    return float(f"{value:.3g}")
