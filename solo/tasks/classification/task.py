"""Linear evaluation and fine-tuning: a classifier on top of stored weights."""

from typing import Any

import numpy as np

from solo.config.schema import Config
from solo.data.dataset import Dataset, Given, open_dataset
from solo.data.provenance import TrainedOn
from solo.errors import ConfigError
from solo.eval.intervals import balanced_interval
from solo.methods import LinearModel
from solo.runs.work_folder import WorkFolder
from solo.serialization import write_csv
from solo.tasks.classification.datamodule import ClassifierDataModule
from solo.tasks.classification.precomputed import PrecomputedDataModule
from solo.terminal import printable
from solo.train.loop.datamodule import DataModule
from solo.train.task import TrainingTask

_CLASSES_SHOWN = 3


class LinearEvaluation(TrainingTask):
    model_class = LinearModel

    def open_dataset(self, cfg: Config, given: Given) -> Dataset:
        dataset = open_dataset(cfg, given, labelled_only=True)
        if dataset.train.labelled and dataset.val is None:
            raise ConfigError(
                "Linear evaluation needs labelled images in data.val_path, or data.val_fraction."
            )
        if cfg.scheduler.name == "reduce":
            dataset.guard.warn(
                "scheduler.name=reduce follows the validation loss, so the validation accuracy is "
                "a little optimistic. Score the classifier on other images, with `solo predict`."
            )
        return dataset

    def trained_on(self, cfg: Config, dataset: Dataset) -> TrainedOn:
        return super().trained_on(cfg, dataset) if cfg.finetune else TrainedOn()

    def datamodule(self, cfg: Config) -> type[DataModule]:
        return PrecomputedDataModule if cfg.precompute else ClassifierDataModule

    def validation_details(self, model: LinearModel) -> list[tuple[int, int]]:
        """For each class, the numbers of its correctly classified images and of all its images."""
        return model.tally.per_class

    def summarise(
        self,
        model: LinearModel,
        work: WorkFolder,
        dataset: Dataset,
        metrics: dict[str, float],
        details: list[Any],
    ) -> tuple[dict[str, Any], list[str]]:
        lines = []
        for name, accuracy in metrics.items():
            if name.startswith("val_acc1_lr_"):
                lr = name.removeprefix("val_acc1_lr_")
                mark = " (chosen)" if lr == f"{metrics['best_lr']:g}" else ""
                lines.append(f"  lr {lr}: {accuracy:.1f}%{mark}")
        classes = [
            (name, images, 100 * hits / images)
            for name, (hits, images) in zip(dataset.train.classes, details, strict=False)
            if images
        ]
        entries: dict[str, Any] = {"classes": list(dataset.train.classes)}
        if not classes:
            return entries, lines
        write_csv(work.path / "per_class.csv", [("class", "images", "acc1"), *classes])
        hardest = sorted(classes, key=lambda row: row[2])[:_CLASSES_SHOWN]
        names = ", ".join(f"{printable(name)} {share:.1f}%" for name, _, share in hardest)
        lines.append(f"Hardest classes: {names}. All are in per_class.csv.")
        entries["per_class_acc1"] = {name: accuracy for name, _, accuracy in classes}
        interval = balanced_interval(*np.array(details).T)
        entries["val_balanced_acc_interval"] = [100 * interval.low, 100 * interval.high]
        return entries, lines
