"""The part of a config that names an experiment, as dotted keys."""

from typing import Any

from solo.config.command import command_of
from solo.config.convert import is_under, leaves, plain
from solo.config.dump import digest, templated
from solo.config.schema import Config

Differences = dict[str, tuple[Any, Any]]  # key -> (its stored value, its value now)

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
    "data.cache_gb",
    "data.max_skipped",
    "data.worker_start_method",
    "backbone.grad_checkpointing",
    "run_dir",
    "checkpoint",
    "auto_resume",
    "wandb",
    "tensorboard",
    "mlflow",
    "callbacks",
    "profiler",
    "rank_eval",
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
    "data.boxes",
    "data.box_format",
    "limit_val_batches",
)
FORK = "fork_from"
# Where its inputs lie. They are compared by what they hold, so they may move.
LOCATIONS = ("data.train_path", "data.val_path", "backbone.weights", "method_kwargs.teacher", FORK)


def decides_result(key: str) -> bool:
    """Whether another value of this dotted key trains other weights."""
    return not is_under(key, *INCIDENTAL, *DESCRIPTIVE, *LOCATIONS)


def deciding(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if decides_result(key)}


def experiment(cfg: Config) -> dict[str, Any]:
    """The dotted keys of a resolved config, less those that say how it is launched and logged."""
    ignored = (*INCIDENTAL, "max_epochs") if cfg.max_steps else INCIDENTAL
    return {key: value for key, value in leaves(plain(cfg)) if not is_under(key, *ignored)}


def stored_experiment(cfg: Config) -> dict[str, Any]:
    """`experiment`, with a digest in place of each value that may be a secret."""
    hidden = templated(cfg, plain(cfg))
    return {k: _hidden(v) if k in hidden else v for k, v in experiment(cfg).items()}


def stated(cfg: Config) -> dict[str, Any]:
    """The `recipes` that the command named, and those of its own `keys` that decide the result."""
    command = command_of(cfg)
    return {"recipes": command.recipes, "keys": deciding(command.keys)}


def _hidden(value: Any) -> str:
    return f"sha256:{digest(value)[:16]}"


def is_hidden(saved: Any) -> bool:
    return isinstance(saved, str) and saved.startswith("sha256:")


def same_value(saved: Any, now: Any) -> bool:
    return saved in (now, _hidden(now))


def nested(flat: dict[str, Any]) -> Any:
    """The reverse of `leaves`."""
    children: dict[str, dict[str, Any]] = {}
    for key, value in flat.items():
        name, _, rest = key.partition(".")
        children.setdefault(name, {})[rest] = value
    tree = {name: below[""] if "" in below else nested(below) for name, below in children.items()}
    positions = [str(position) for position in range(len(tree))]
    return [tree[name] for name in positions] if tree and set(tree) == set(positions) else tree
