"""A config as it is stored, and the part of it that names an experiment."""

import dataclasses
import hashlib
import json
import os
from typing import Any

import yaml

from solo.config.convert import convert, leaves, plain
from solo.config.fields import AUTO
from solo.config.files import Loader, Tree
from solo.config.overrides import assign
from solo.config.registry import declaration
from solo.config.schema import OPTIMIZER_OPTIONS, Config, Momentum, View

# How a run is launched, logged and saved. None of these changes what it computes.
INCIDENTAL = (
    "accelerator",
    "devices",
    "num_nodes",
    "strategy",
    "distributed_timeout",
    "deterministic",
    "compile",
    "performance",
    "imports",
    "data.num_workers",
    "data.max_skipped",
    "data.worker_start_method",
    "backbone.grad_checkpointing",
    "run_dir",
    "checkpoint",
    "auto_resume",
    "wandb",
    "tensorboard",
    "report",
    "log_every_n_steps",
    "check_val_every_n_epoch",
    "val_check_interval",
    "enable_progress_bar",
)
# What a run is called, and how it is measured. A stopped run resumes when these change.
DESCRIPTIVE = (
    "name",
    "knn_eval",
    "data.fit",
    "data.val_split",
    "data.root",
    "data.path_column",
    "data.label_type",
    "data.missing_labels",
    "data.empty_labels",
    "data.label_separator",
    "data.decimal_mark",
    "data.split_column",
    "data.masks",
    "limit_val_batches",
)
# Where its inputs lie. They are compared by what they hold, so they may move.
LOCATIONS = ("data.train_path", "data.val_path", "backbone.weights", "method_kwargs.teacher")


# A new key's default usually means what happened before the key existed. These correct a wrong
# result instead, so runs that were stored without them keep the value given here.
_BEFORE_THE_KEY = {
    "value_range": None,
    "nodata": None,
    "fallback": "center",
    "trust_classifier": True,
    "holdout_fraction": 0.0,
    "balance_classes": False,
    "freeze_batchnorm": False,
}


class _Dumper(yaml.SafeDumper):
    """Quotes whatever our loader or another YAML reader would take for a number."""

    yaml_implicit_resolvers = {
        **yaml.SafeDumper.yaml_implicit_resolvers,
        None: Loader.yaml_implicit_resolvers[None],
    }


def _templated(cfg: Config, tree: Tree) -> dict[str, str]:
    """The keys that still hold what their `${...}` gave, with the text as it was written."""
    values = dict(leaves(tree))
    return {
        key: text
        for key, (text, value) in cfg._templates.items()
        if values.get(key) in (value, os.path.abspath(value))
    }


def stored(cfg: Config) -> Tree:
    """Plain values that repeat the run, without `run_dir` or values from the environment."""
    tree = plain(cfg)
    for key, text in _templated(cfg, tree).items():
        assign(tree, key, text)
    del tree["run_dir"]
    for key in ("batch_size", "global_batch_size"):
        if tree["optimizer"][key] is None:
            del tree["optimizer"][key]
    return tree


def to_yaml(cfg: Config) -> str:
    return yaml.dump(stored(cfg), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _is_under(key: str, parents: tuple[str, ...]) -> bool:
    return f"{key}.".startswith(tuple(f"{parent}." for parent in parents))


def decides_result(key: str) -> bool:
    """Whether another value of this dotted key trains other weights."""
    return not _is_under(key, (*INCIDENTAL, *DESCRIPTIVE, *LOCATIONS))


def experiment(cfg: Config) -> dict[str, Any]:
    """The dotted keys of a resolved config, less those that say how it is launched and logged."""
    ignored = (*INCIDENTAL, "max_epochs") if cfg.max_steps else INCIDENTAL
    return {key: value for key, value in leaves(plain(cfg)) if not _is_under(key, ignored)}


def stored_experiment(cfg: Config) -> dict[str, Any]:
    """`experiment`, with a digest in place of each value that may be a secret."""
    hidden = _templated(cfg, plain(cfg))
    return {k: _hidden(v) if k in hidden else v for k, v in experiment(cfg).items()}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _hidden(value: Any) -> str:
    return f"sha256:{digest(value)[:16]}"


def same_value(saved: Any, now: Any) -> bool:
    return saved in (now, _hidden(now))


def differences(saved: dict[str, Any], cfg: Config) -> dict[str, tuple[Any, Any]]:
    """Key -> (saved, now), wherever `cfg` would train other weights than the stored experiment."""
    saved = _with_newer_keys(saved, cfg)
    now = experiment(cfg)
    shown = stored_experiment(cfg)
    return {
        key: (saved.get(key), shown.get(key))
        for key in sorted(saved.keys() | now.keys())
        if decides_result(key) and not same_value(saved.get(key), now.get(key))
    }


def with_stored_settings(cfg: Config, saved: dict[str, Any]) -> Config:
    """A copy of the resolved `cfg`, with the stored experiment's value in each key that decides
    the result, and in a `data.fit` that is not stated. Paths, names and the way of launching stay
    as `cfg` has them."""
    now = dict(leaves(plain(cfg)))
    values = {key: value for key, value in now.items() if not decides_result(key)}
    for key, value in _with_newer_keys(saved, cfg).items():
        if decides_result(key):
            values[key] = now.get(key) if same_value(value, now.get(key)) else value
    if cfg._command and cfg._command.keys.get("data.fit", AUTO) == AUTO:
        values["data.fit"] = saved.get("data.fit", "center")
    restored: Config = convert(_nested(values), Config)
    restored._templates = dict(cfg._templates)
    restored._command = cfg._command
    return restored


def _with_newer_keys(saved: dict[str, Any], cfg: Config) -> dict[str, Any]:
    """A key that did not exist when the run was stored had the default of its dataclass."""
    stored_tree = _nested(saved)
    now = _nested(experiment(cfg))
    defaults = plain(Config(momentum=Momentum()))
    if stored_tree.get("method") == cfg.method:
        defaults["method_kwargs"] = _field_defaults(declaration(cfg.method).Config)
    if (
        saved.get("optimizer.name") == cfg.optimizer.name
        and cfg.optimizer.name in OPTIMIZER_OPTIONS
    ):
        defaults["optimizer"]["kwargs"] = _field_defaults(OPTIMIZER_OPTIONS[cfg.optimizer.name])
    _fill(stored_tree, defaults, now)
    for view in stored_tree.get("augmentations") or []:
        _fill(view, plain(View()), now["augmentations"][0])
    filled = dict(leaves(stored_tree))
    if "scheduler.warmup" not in saved and _ignored_its_warmup(saved):
        filled["scheduler.warmup"] = False
    for key in filled.keys() - saved.keys():
        if has_a_new_default(key):
            filled[key] = _BEFORE_THE_KEY[key.rpartition(".")[2]]
    return filled


def _ignored_its_warmup(saved: dict[str, Any]) -> bool:
    """Before `scheduler.warmup`, only the `warmup_` schedules read `scheduler.warmup_epochs`."""
    has_length = saved.get("scheduler.warmup_epochs", 0) not in ("auto", 0)
    return has_length and not saved["scheduler.name"].startswith("warmup")


def has_a_new_default(key: str) -> bool:
    """Whether `key`, or the list that it is an item of, is one of `_BEFORE_THE_KEY`."""
    return not key.startswith("method_kwargs.") and not _BEFORE_THE_KEY.keys().isdisjoint(
        key.split(".")
    )


def _field_defaults(options: type) -> Tree:
    defaults = {}
    for option in dataclasses.fields(options):
        if option.default_factory is not dataclasses.MISSING:
            defaults[option.name] = plain(option.default_factory())
        elif option.default is not dataclasses.MISSING:
            defaults[option.name] = plain(option.default)
    return defaults


def _fill(tree: Tree, defaults: Tree, now: Tree) -> None:
    """Give `tree` the default of each key that `now` has and it lacks, at any depth."""
    for key in now.keys() & defaults.keys():
        is_block = isinstance(now[key], dict) and isinstance(defaults[key], dict)
        tree.setdefault(key, {} if is_block else defaults[key])
        if is_block and isinstance(tree[key], dict):
            _fill(tree[key], defaults[key], now[key])


def _nested(flat: dict[str, Any]) -> Any:
    """The reverse of `leaves`."""
    children: dict[str, dict[str, Any]] = {}
    for key, value in flat.items():
        name, _, rest = key.partition(".")
        children.setdefault(name, {})[rest] = value
    tree = {name: below[""] if "" in below else _nested(below) for name, below in children.items()}
    positions = [str(position) for position in range(len(tree))]
    return [tree[name] for name in positions] if tree and set(tree) == set(positions) else tree
