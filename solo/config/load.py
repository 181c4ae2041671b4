"""From a name, a path or a mapping to a checked `Config`."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from solo.config import command, dialect, files, idle, merge, supervised, trainer_keys
from solo.config.checks import check
from solo.config.convert import convert, is_under, leaves, plain
from solo.config.declaration import Declaration
from solo.config.fields import AUTO, Options
from solo.config.files import Tree
from solo.config.imports import run_imports
from solo.config.interpolation import resolved, templates
from solo.config.overrides import Override, apply, parse_override
from solo.config.schema import DEFAULT_EPOCHS, FINETUNE, OPTIMIZER_OPTIONS, Config, Momentum
from solo.config.tasks import PRETRAIN, trains_classifier
from solo.errors import ConfigError
from solo.storage import Place

ConfigSource = Place | Mapping[str, Any] | DictConfig | Config | None
FindMethod = Callable[[Any], type[Declaration]]
CheckOptimizer = Callable[[str, Options], None]

_HEAD_WARMUP_SHARE = 0.1  # of a run from starting weights, in which only the new heads train
_DEFAULTS = {
    "augmentations": "symmetric",
    "optimizer": {"name": "adamw", "global_batch_size": 256},
}


def read_config(
    source: ConfigSource,
    overrides: Iterable[str | Override] | None = None,
    *,
    task: str | None = None,
    find_method: FindMethod,
    check_optimizer: CheckOptimizer | None = None,
) -> Config:
    """The work of `solo.load_config`, which is given what only the layers above can know.

    Args:
        source: a recipe's name, a YAML file, a dict, a DictConfig or a Config.
        overrides: `KEY=VALUE` texts.
        task: read it as a config of this task, even if it does not say so.
        find_method: gives the class for the value of the key `method`. It is called once, after
            the config's `imports` have run.
        check_optimizer: raises a ConfigError for the name and options of one of timm's optimizers.
    """
    given = [overrides] if isinstance(overrides, str) else overrides or ()
    parsed = [parse_override(o) if isinstance(o, str) else o for o in given]
    origins: list[tuple[Path, str]] = []
    try:
        return _load(source, parsed, task, find_method, check_optimizer, origins)
    except ConfigError as error:
        typed = any(is_under(error.key, override.key) for override in parsed)
        place = files.place_of(error.key, origins) if error.key and not typed else None
        if place:
            raise ConfigError(f"{place}: {error}", error.key) from None
        raise


def _load(
    source: ConfigSource,
    parsed: list[Override],
    task: str | None,
    find_method: FindMethod,
    check_optimizer: CheckOptimizer | None,
    origins: list[tuple[Path, str]],
) -> Config:
    list_edits = [override for override in parsed if override.in_list]
    last: Tree = {}
    apply(last, (o for o in parsed if not o.in_list and not o.remove))
    layers = _layers(source, last, origins)
    if any("pretrained_feature_extractor" in layer for layer in (*layers, last)):
        task = task if task not in (None, PRETRAIN) else "linear"  # solo-learn marks it so
    tree: Tree = {}
    for layer in layers:
        tree = merge.merge(tree, layer)
    if task not in (None, PRETRAIN):
        if tree.get("method") not in (None, task) and trains_classifier(task):
            tree = supervised.borrow(tree, task)
        last["method"] = task
    apply(tree, (o for o in parsed if not o.in_list and o.remove))
    tree = merge.merge(tree, last)

    from_solo_learn = dialect.is_theirs(tree)
    if not from_solo_learn:
        trainer_keys.translate(tree)
        _check_early(tree, list_edits)

    imports = run_imports(convert(resolved(tree, "imports") or [], list[str], "imports"))
    method = find_method(resolved(tree, "method") or Config().method)
    if from_solo_learn:
        defaults = dialect.translate(tree, method.needs.teacher)
        trainer_keys.translate(tree)
    else:
        defaults = merge.merge(_DEFAULTS, method.defaults)
    tree = merge.under_defaults(tree, defaults)
    apply(tree, list_edits)

    values = merge.merge({}, resolved(tree))
    cfg: Config = convert(values, Config)
    cfg._method_class = method
    cfg.imports = imports
    cfg.method_kwargs = _options(cfg.method_kwargs, method.Config, "method_kwargs")
    if known := OPTIMIZER_OPTIONS.get(cfg.optimizer.name):
        cfg.optimizer.kwargs = _options(cfg.optimizer.kwargs, known, "optimizer.kwargs")
    elif check_optimizer:
        check_optimizer(cfg.optimizer.name, cfg.optimizer.kwargs)
    stated = command.record(source, layers, origins, parsed, cfg).keys
    _choose_warmup(cfg, stated, from_solo_learn)
    unused = _idle_keys(source, cfg, stated, parsed, from_solo_learn)
    _complete(cfg)
    if from_solo_learn:
        dialect.complete(cfg)
    cfg._templates = dict(source._templates) if isinstance(source, Config) else {}
    loaded = dict(leaves(plain(cfg)))
    cfg._templates |= {key: (text, loaded[key]) for key, text in templates(tree, loaded).items()}
    cfg._command = command.record(source, layers, origins, parsed, cfg)
    check(cfg)
    idle.warn_of(unused)
    return cfg


def _choose_warmup(cfg: Config, stated: Collection[str], from_solo_learn: bool) -> None:
    """A schedule that has no warmup of its own takes none from a recipe or a default."""
    scheduler = cfg.scheduler
    if scheduler.name.startswith("warmup") or scheduler.warmup != AUTO or not scheduler.warms_up:
        return
    if "scheduler.warmup_epochs" not in stated:
        scheduler.warmup_epochs = AUTO
    elif from_solo_learn:  # which ignores the key under these schedules
        scheduler.warmup = False


def _idle_keys(
    source: ConfigSource, cfg: Config, stated: Tree, overrides: list[Override], solo_learn: bool
) -> dict[str, str]:
    """Without those that were reported when `source` itself was loaded.

    solo-learn ignores such keys, so its configs are never refused.
    """
    keys = {key for key, value in stated.items() if value != command.REMOVED}
    typed = {key for key in keys for o in overrides if is_under(key, o.key)}
    earlier = source._command.keys if isinstance(source, Config) and source._command else {}
    refusable = set() if solo_learn else typed | (keys - earlier.keys())
    found = idle.idle_keys(cfg, keys, typed, refusable)
    if isinstance(source, Config) and source._command and not overrides:
        return found if command.command_of(source).keys != source._command.keys else {}
    return found


def _check_early(tree: Tree, list_edits: list[Override]) -> None:
    """Report what is wrong under any method, before finding the method imports torch."""
    still_to_edit = {override.key.partition(".")[0] for override in list_edits}
    settled = {
        key: value
        for key, value in tree.items()
        if key not in still_to_edit and "${" not in str(value) and "???" not in str(value)
    }
    convert(settled, Config)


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


def _options(given: Options, kind: type, key: str) -> Options:
    return Options(plain(convert(dict(given), kind, key)))


def _complete(cfg: Config) -> None:
    """Defaults that depend on other keys."""
    cfg.name = cfg.name or f"{cfg.method}-{cfg.data.dataset}".removesuffix("-custom")
    if cfg.backbone.name == AUTO and not cfg.backbone.weights:
        cfg.backbone.name = "resnet18"
    if cfg.method_class.needs.teacher:
        cfg.momentum = cfg.momentum or Momentum()
    cfg.augmentations = [view for view in cfg.augmentations if view.num_crops]
    classifies = trains_classifier(cfg.method)
    searches_lr = classifies and not cfg.finetune and cfg.optimizer.lr == AUTO
    if cfg.optimizer.lr_grid == AUTO and not searches_lr:
        cfg.optimizer.lr_grid = None
    if cfg.backbone.frozen_share == AUTO:
        has_new_heads = cfg.backbone.weights and not classifies
        cfg.backbone.frozen_share = _HEAD_WARMUP_SHARE if has_new_heads else 0.0
    if classifies:
        supervised.complete(cfg)
    if cfg.max_steps is None and cfg.max_epochs is None and cfg.method != FINETUNE:
        cfg.max_epochs = DEFAULT_EPOCHS
