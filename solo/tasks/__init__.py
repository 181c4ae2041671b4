"""Supervised training, with a folder for each task."""

from solo.tasks.classification.task import LinearEvaluation
from solo.tasks.finetuning.task import FineTuning
from solo.train.task import TrainingTask

# Each also has a row in `solo.config.tasks.TASKS`, with what a config needs to know of it.
TASK_CLASSES: dict[str, type[TrainingTask]] = {"linear": LinearEvaluation, "finetune": FineTuning}
