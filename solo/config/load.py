"""`load_config`: from a name, a path or a mapping to a checked `Config`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from solo.config import dialect, files, merge
from solo.config.checks import check
from solo.config.convert import convert, leaves, plain
from solo.config.fields import AUTO, Options
from solo.config.files import Tree
from solo.config.interpolation import resolved
from solo.config.overrides import Override, parse_override
from solo.config.registry import Declaration, declaration, run_imports
from solo.config.schema import (
    DEFAULT_EPOCHS,
    LINEAR,
    OPTIMIZER_OPTIONS,
    PRECOMPUTED_EPOCHS,
    Config,
    Momentum,
    ResizedCrop,
    View,
)
from solo.errors import ConfigError, log
from solo.files import Place

ConfigSource = Place | Mapping[str, Any] | DictConfig | Config | None

_DEFAULTS = {
    "augmentations": "symmetric",
    "optimizer": {"name": "adamw", "global_batch_size": 256},
}
HEAD_WARMUP_SHARE = 0.1
_PRETRAINING_ONLY = ("name", "method_kwargs", "momentum", "augmentations", "scheduler", "knn_eval")


def load_config(
    source: ConfigSource = None,
    overrides: Iterable[str | Override] | None = None,
    *,
    linear: bool = False,
    method: type[Declaration] | None = None,
) -> Config:
    """Read and check a config. It touches neither data nor devices, so `auto` stays `auto`.

    Args:
        source: a recipe's name, a YAML file, a dict, a DictConfig or a Config.
        overrides: `KEY=VALUE` texts, as on the command line.
        linear: read it as a linear evaluation, even if it does not say so.
        method: the class whose `Config`, `defaults` and `needs` apply, in place of those of the
            registered method that the key `method` names.
    """
    parsed = [parse_override(o) if isinstance(o, str) else o for o in _listed(overrides)]
    origins: list[tuple[Path, str]] = []
    try:
        return _load(source, parsed, linear, method, origins)
    except ConfigError as error:
        typed = any(f"{error.key}.".startswith(f"{override.key}.") for override in parsed)
        if error.key and not typed and (place := files.place_of(error.key, origins)):
            raise ConfigError(f"{place}: {error}", error.key) from None
        raise


def _load(
    source: ConfigSource,
    parsed: list[Override],
    linear: bool,
    method: type[Declaration] | None,
    origins: list[tuple[Path, str]],
) -> Config:
    last = merge.as_layer(parsed)
    layers = _layers(source, last, origins)
    linear = linear or any("pretrained_feature_extractor" in layer for layer in (*layers, last))
    tree: Tree = {}
    for layer in layers:
        tree = merge.merge(tree, layer)
    if linear:
        tree = _for_linear(tree)
        last["method"] = LINEAR
    merge.remove_keys(tree, parsed)
    tree = merge.merge(tree, last)

    imports = run_imports(convert(resolved(tree, "imports") or [], list[str], "imports"))
    method = method or declaration(resolved(tree, "method") or Config().method)
    defaults, theirs = merge.merge(_DEFAULTS, method.defaults), dialect.is_theirs(tree)
    if theirs:
        defaults = dialect.translate(tree, method.needs.teacher)
    tree = merge.under_defaults(tree, defaults)
    merge.edit_lists(tree, parsed)

    values = merge.merge({}, resolved(tree))
    cfg: Config = convert(values, Config)
    cfg.imports = imports
    cfg.method_kwargs = _options(cfg.method_kwargs, method.Config, "method_kwargs")
    options = OPTIMIZER_OPTIONS[cfg.optimizer.name]
    cfg.optimizer.kwargs = _options(cfg.optimizer.kwargs, options, "optimizer.kwargs")
    _complete(cfg, method.needs.teacher)
    if theirs:
        dialect.complete(cfg)
    cfg._templates = dict(source._templates) if isinstance(source, Config) else {}
    cfg._templates |= _templates(tree, cfg)
    check(cfg, method.needs)
    return cfg


def _listed(overrides: Iterable[str | Override] | None) -> list[str | Override]:
    return [overrides] if isinstance(overrides, str) else list(overrides or ())


def _layers(source: ConfigSource, choices: Tree, origins: list[tuple[Path, str]]) -> list[Tree]:
    if source is None:
        return []
    if isinstance(source, str | os.PathLike):
        return files.read_layers(files.find(source), choices, origins)
    if not isinstance(source, Mapping | Config):
        raise ConfigError(f"A config is a name, a path or a dict, not a {type(source).__name__}.")
    return [_unwrapped(plain(source))]


def _unwrapped(value: Any) -> Any:
    if isinstance(value, DictConfig | ListConfig):
        return plain(OmegaConf.to_container(value))
    if isinstance(value, Mapping):
        return {key: _unwrapped(item) for key, item in value.items()}
    return [_unwrapped(item) for item in value] if isinstance(value, list) else plain(value)


def _for_linear(tree: Tree) -> Tree:
    """Of a pretraining config, a linear evaluation keeps the data, the batch and the launch."""
    if tree.get("method") in (None, LINEAR):
        return tree
    log.warning(
        "This is a pretraining config (method: %s). Linear evaluation takes its data, batch size, "
        "length and devices, and uses its own optimizer and views.",
        tree["method"],
    )
    batch = {k: v for k, v in merge.block(tree, "optimizer").items() if k.endswith("batch_size")}
    kept = {key: value for key, value in tree.items() if key not in (*_PRETRAINING_ONLY, "run_dir")}
    kept["backbone"] = {
        k: v
        for k, v in merge.block(tree, "backbone").items()
        if k in ("name", "kwargs", "stem", "weights")
    }
    return kept | {"optimizer": batch}


def _options(given: Options, kind: type, key: str) -> Options:
    return Options(plain(convert(dict(given), kind, key)))


def _complete(cfg: Config, has_teacher: bool) -> None:
    """Defaults that depend on other keys."""
    cfg.name = cfg.name or f"{cfg.method}-{cfg.data.dataset}".removesuffix("-custom")
    if cfg.backbone.name == AUTO and not cfg.backbone.weights:
        cfg.backbone.name = "resnet18"
    if cfg.max_steps is None:
        cfg.max_epochs = cfg.max_epochs or (
            PRECOMPUTED_EPOCHS if cfg.precompute else DEFAULT_EPOCHS
        )
    if cfg.optimizer.lr_grid == AUTO:
        searches = cfg.method == LINEAR and not cfg.finetune and cfg.optimizer.lr == AUTO
        cfg.optimizer.lr_grid = AUTO if searches else None
    if cfg.backbone.frozen_share == AUTO:
        continues = cfg.backbone.weights and cfg.method != LINEAR
        cfg.backbone.frozen_share = HEAD_WARMUP_SHARE if continues else 0.0
    if has_teacher:
        cfg.momentum = cfg.momentum or Momentum()
    cfg.augmentations = [view for view in cfg.augmentations if view.num_crops]
    if cfg.precompute:  # the one view that is extracted is evaluation's
        cfg.augmentations = [
            View(ResizedCrop(False), crop_size=v.crop_size) for v in cfg.augmentations[:1]
        ]
    for view in cfg.augmentations if cfg.auto_augment else ():
        view.rand_augment = view.rand_augment or "rand-m9-mstd0.5-inc1"


def _templates(tree: Tree, cfg: Config) -> dict[str, tuple[str, str]]:
    values = dict(leaves(plain(cfg)))
    return {
        key: (text, values[key])
        for key, text in leaves(tree)
        if "${" in str(text) and isinstance(values.get(key), str)
    }
