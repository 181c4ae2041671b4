"""What the trainer asks of a kind of training."""

from typing import Any

import numpy as np

from solo.batch import NO_LABEL
from solo.config.fields import AUTO
from solo.config.schema import Config
from solo.data.dataset import Dataset, Given, open_dataset
from solo.data.provenance import TrainedOn
from solo.data.sources.identity import digests
from solo.data.sources.targets import Masks
from solo.methods import BaseMethod
from solo.runs.work_folder import WorkFolder
from solo.train.mixing.images import LabelledImages


class TrainingTask:
    """Pretraining. A task in `solo/tasks/` overrides what differs from it."""

    model_class: type[BaseMethod]  # of such a task. Its `defaults` hold the task's views.
    scores_shown = {"val_acc1": "probe", "val_knn_acc1": "kNN"}  # in the progress bar, by label

    # Before the first step.

    def open_dataset(self, cfg: Config, given: Given) -> Dataset:
        return open_dataset(cfg, given)

    def trained_on(self, cfg: Config, dataset: Dataset) -> TrainedOn:
        """The images that shape the backbone in this run, with their labels or without."""
        train = dataset.train
        needs = cfg.method_class.needs
        with_labels = (train.labels != NO_LABEL) & needs.labels
        if needs.masks and isinstance(train.targets, Masks):
            with_labels |= train.targets.known
        seen = TrainedOn.of(train, with_labels)
        choosing = LabelledImages.of(dataset).choosing if cfg.backbone.weight_mix == AUTO else None
        if choosing:
            return seen | TrainedOn(chosen_on=digests(choosing, np.arange(len(choosing))))
        return seen

    def datamodule(self, cfg: Config) -> Any:
        """A subclass of the trainer's `DataModule`, or None for that class itself."""
        return None

    def overview(self, model: Any) -> dict[str, str]:
        """More lines for the start of the run, by their headings."""
        return {}

    def blank_targets(self, model: Any, batch_size: int) -> dict[str, Any]:
        """`batch.extras` of the shapes that the task's loader adds, for estimating memory."""
        return {}

    # At the end.

    def validation_details(self, model: Any) -> list[Any]:
        """Plain values about the validation that has just ended, to keep for `summarise`."""
        return []

    def summarise(
        self,
        model: Any,
        work: WorkFolder,
        dataset: Dataset,
        metrics: dict[str, float],
        details: list[Any],
    ) -> tuple[dict[str, Any], list[str]]:
        """Write the task's own files. Returns more entries for summary.json, and lines to print."""
        return {}, []


def task_of(cfg: Config) -> TrainingTask:
    return (cfg._task_class or TrainingTask)()
