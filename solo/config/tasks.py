"""What a config knows of each task. A task is a kind of training, and a command of `solo`."""

from dataclasses import dataclass
from typing import Any

PRETRAIN = "pretrain"


@dataclass(frozen=True)
class TaskTraits:
    summary: str  # for `solo --help`
    keys: tuple[str, ...] = ()  # top-level config keys that only this task reads
    # Or another supervised head, on top of stored weights. The rules of `supervised.py` then apply
    # to its config, and a report judges it by its score.
    trains_classifier: bool = False


TASKS = {
    PRETRAIN: TaskTraits("pretrain a backbone, or continue a run that was stopped"),
    "linear": TaskTraits(
        "train a linear classifier on a backbone, or fine-tune it",
        ("finetune", "precompute", "label_smoothing", "mixup", "cutmix", "auto_augment", "probe"),
        trains_classifier=True,
    ),
    "finetune": TaskTraits(
        "train a backbone on classes, labels, numbers, masks or boxes",
        ("task", "finetune", "label_smoothing"),
        trains_classifier=True,
    ),
}


def task_name(method: Any) -> str:
    """A config's `method` is the name of its task, except in pretraining, which has many."""
    return method if isinstance(method, str) and method in TASKS else PRETRAIN


def trains_classifier(method: Any) -> bool:
    return TASKS[task_name(method)].trains_classifier
