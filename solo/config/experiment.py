"""A config as it is stored, and the part of it that names an experiment."""

import hashlib
import json
import os
from typing import Any

import yaml

from solo.config.convert import leaves, plain
from solo.config.files import Loader, Tree
from solo.config.overrides import assign
from solo.config.schema import Config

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


def experiment(cfg: Config) -> dict[str, Any]:
    """The dotted keys of a resolved config that decide its result."""
    ignored = (*INCIDENTAL, "max_epochs") if cfg.max_steps else INCIDENTAL
    prefixes = tuple(f"{key}." for key in ignored)
    return {key: value for key, value in leaves(plain(cfg)) if not f"{key}.".startswith(prefixes)}


def stored_experiment(cfg: Config) -> dict[str, Any]:
    """`experiment`, with a digest in place of each value that may be a secret."""
    hidden = _templated(cfg, plain(cfg))
    return {k: _hidden(v) if k in hidden else v for k, v in experiment(cfg).items()}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _hidden(value: Any) -> str:
    return f"sha256:{digest(value)[:16]}"


def differences(saved: dict[str, Any], cfg: Config) -> dict[str, tuple[Any, Any]]:
    """Key -> (saved, now) wherever `cfg` is not the experiment that was stored.

    A key that did not exist when it was stored counts as having had its default.
    """
    now, shown = experiment(cfg), stored_experiment(cfg)
    saved = {key: value for key, value in experiment(Config()).items() if key in now} | saved
    return {
        key: (saved.get(key), shown.get(key))
        for key in sorted(saved.keys() | now.keys())
        if saved.get(key) not in (now.get(key), _hidden(now.get(key)))
    }
