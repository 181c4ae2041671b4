"""Helpers of release 0.1.0 that solo itself no longer uses, written in terms of their successors.

Programs reach them under their old names, through the table in `solo.moved`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from PIL import Image
from torch import Tensor, nn

from solo import distributed
from solo.backbones.families import vit_adapter_for
from solo.config import Config
from solo.config.auto import Facts
from solo.config.fields import AUTO
from solo.config.load import ConfigSource
from solo.config.tasks import PRETRAIN, task_for
from solo.data.dataset import Dataset
from solo.errors import ConfigError
from solo.plan.resolve import resolve_views
from solo.train.api import config_for
from solo.train.launch.layout import Layout
from solo.train.preparation import Run, prepare_run, read_weights

Labelled = list[tuple[Tensor, Tensor]]
Net = Callable[[Tensor, Tensor | None], Sequence[Tensor]]


def pretraining_config(source: ConfigSource, overrides: Iterable[str] | None) -> Config:
    return config_for(PRETRAIN, source, overrides)


def linear_config(source: ConfigSource, overrides: Iterable[str] | None) -> Config:
    return config_for("linear", source, overrides)


def is_fitted(cfg: Config) -> bool:
    values: list[Any] = [cfg.data.channels, cfg.data.mean, cfg.data.std]
    for view in cfg.augmentations:
        values += [view.crop_size, view.num_crops]
        values += [view.rrc.crop_min_scale, view.gaussian_blur.max_sigma]
    return cfg.data.num_classes is not None and AUTO not in values


def fit_to_data(cfg: Config, facts: Facts) -> Config:
    return resolve_views(cfg, facts, read_weights(cfg).backbone)


def make_plan(cfg: Config, layout: Layout, facts: Facts) -> Run:
    return prepare_run(cfg, layout, facts)


def check_labels(cfg: Config, dataset: Dataset) -> None:
    if task_for(cfg.method).module(cfg.method).needs.labels and not dataset.train.labelled:
        raise ConfigError(f"{cfg.method} needs labels, and data.train_path has none.")


def inputs_of(cfg: Config, dataset: Dataset) -> dict[str, str]:
    return {"data.train_path": dataset.train.fingerprint()} | read_weights(cfg).fingerprints()


def trust_our_limit(max_pixels: int) -> None:
    """Raise Pillow's limit on an image's pixels, for the whole process."""
    if Image.MAX_IMAGE_PIXELS and max_pixels > 2 * Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = max_pixels


def grid_side(vit: nn.Module, images: Tensor) -> int:
    return vit_adapter_for(vit).grid(images)[1]


def use_fixed_positions(net: nn.Module) -> None:
    vit_adapter_for(net).use_fixed_positions()


def fused_batch_norm(x: Tensor, layer: Any, momentum: float) -> Tensor:
    """Torch's own synchronised BatchNorm, which exists for CUDA only."""
    from torch.nn.modules._functions import SyncBatchNorm

    tensors = (layer.weight, layer.bias, layer.running_mean, layer.running_var)
    default_group = None
    return SyncBatchNorm.apply(
        x, *tensors, layer.eps, momentum, default_group, distributed.world_size()
    )
