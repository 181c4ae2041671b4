"""The table of tasks. A task is a kind of training: pretraining, or linear evaluation.

Each entry becomes a command of `solo`, so this table must not import torch. The class that it
names is imported on first use, and derives from `solo.train.tasks.base.Task`.
"""

import functools
import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from solo.train.tasks.base import Task

PRETRAIN = "pretrain"


@dataclass(frozen=True)
class TaskEntry:
    implementation: str  # MODULE:CLASS
    summary: str  # for `solo --help`
    keys: tuple[str, ...] = ()  # top-level config keys that only this task reads
    trains_classifier: bool = False  # a report then judges it by its accuracy


TASKS = {
    PRETRAIN: TaskEntry(
        "solo.train.tasks.pretraining:Pretraining",
        "pretrain a backbone, or continue a run that was stopped",
    ),
    "linear": TaskEntry(
        "solo.train.tasks.linear:LinearEvaluation",
        "train a linear classifier on a backbone, or fine-tune it",
        keys=(
            "finetune",
            "precompute",
            "label_smoothing",
            "mixup",
            "cutmix",
            "auto_augment",
            "probe",
        ),
        trains_classifier=True,
    ),
}


def task_name(method: Any) -> str:
    """A config's `method` is the name of its task, except in pretraining, which has many."""
    return method if isinstance(method, str) and method in TASKS else PRETRAIN


def task_for(method: Any) -> "Task":
    """The task of a config whose key `method` has this value."""
    return _load(TASKS[task_name(method)].implementation)


@functools.cache
def _load(implementation: str) -> "Task":
    module, _, name = implementation.partition(":")
    return getattr(importlib.import_module(module), name)()
