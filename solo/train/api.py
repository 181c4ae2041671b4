"""The entry points. They import torch only in the processes that train."""

import contextlib
import functools
import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from solo import machine
from solo.config import Config, load_config
from solo.config.checks import global_batch_size
from solo.config.load import ConfigSource
from solo.config.schema import LINEAR
from solo.errors import ConfigError, extra
from solo.files import may_match
from solo.train.launch.layout import Layout, find_layout
from solo.train.launch.processes import run_ranks


def pretrain(
    cfg: ConfigSource,
    overrides: Iterable[str] | None = None,
    *,
    dataset: Any = None,
    val_dataset: Any = None,
) -> Path:
    """Train, or continue the same experiment where it stopped. Returns the run folder.

    `dataset` and `val_dataset` are torch Datasets to use in place of the config's paths.
    """
    return launch(pretraining_config(cfg, overrides), given=(dataset, val_dataset))


def linear(
    cfg: ConfigSource,
    overrides: Iterable[str] | None = None,
    *,
    dataset: Any = None,
    val_dataset: Any = None,
) -> Path:
    """Train a linear classifier on the frozen `backbone.weights`. Returns the run folder."""
    return launch(linear_config(cfg, overrides), given=(dataset, val_dataset))


def pretraining_config(source: ConfigSource, overrides: Iterable[str] | None) -> Config:
    cfg = load_config(source, overrides)
    if cfg.method == LINEAR:
        raise ConfigError(
            "This config is a linear evaluation: run it with `solo linear`. To pretrain from "
            "stored weights, give backbone.weights in place of pretrained_feature_extractor."
        )
    return cfg


def linear_config(source: ConfigSource, overrides: Iterable[str] | None) -> Config:
    cfg = load_config(source, overrides, linear=True)
    _check_weights(cfg)  # here too, since a dry run launches nothing
    return cfg


def _check_weights(cfg: Config) -> None:
    if cfg.method == LINEAR and not cfg.backbone.weights:
        raise ConfigError(
            "pretrained_feature_extractor is not set. Give the run folder, checkpoint, export or "
            "hub name to evaluate."
        )


def launch(cfg: Config, quiet: bool = False, given: tuple[Any, Any] = (None, None)) -> Path:
    check_before_launch(cfg)
    layout = find_layout(cfg)
    global_batch_size(cfg, layout.world_size)
    work = functools.partial(_train, cfg, quiet, given)
    return work(layout) if layout.started else run_ranks(work, layout, cfg)


def check_before_launch(cfg: Config) -> None:
    """The commonest mistakes, found before seconds go into imports and processes."""
    _check_weights(cfg)
    if cfg.tensorboard.enabled:
        extra("tensorboard", "tensorboard", "tensorboard.enabled")
    for key in ("train_path", "val_path") if cfg.data.dataset == "custom" else ():
        path = getattr(cfg.data, key)
        if isinstance(path, str) and not may_match(path):
            raise ConfigError(f"data.{key}: there is no file or folder {os.path.abspath(path)}.")


def _train(cfg: Config, quiet: bool, given: tuple[Any, Any], layout: Layout) -> Path:
    with machine.importing():
        from solo.train.run import train

    with contextlib.redirect_stdout(io.StringIO()) if quiet else contextlib.nullcontext():
        return train(cfg, layout, given)
