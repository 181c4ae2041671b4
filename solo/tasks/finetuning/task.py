"""`solo finetune`, as the trainer sees it."""

import functools
from typing import Any

from solo import checkpoints
from solo.backbones.importers.state_dict import under
from solo.config.schema import Config
from solo.data.dataset import Dataset, Given, on_every_rank
from solo.evaluation.scoring import write_findings
from solo.inference.predictor import write_head
from solo.runs.work_folder import WorkFolder
from solo.tasks.finetuning.datamodule import FineTuningDataModule
from solo.tasks.finetuning.dataset import open_labelled
from solo.tasks.finetuning.model import FineTuner
from solo.train.loop.datamodule import DataModule
from solo.train.task import TrainingTask


class FineTuning(TrainingTask):
    model_class = FineTuner
    scores_shown = {
        "val_balanced_acc": "balanced accuracy",
        "val_acc1": "accuracy",
        "val_miou": "mIoU",
        "val_map": "mAP",
        "val_r2": "R²",
    }

    def open_dataset(self, cfg: Config, given: Given) -> Dataset:
        return on_every_rank(cfg, given, functools.partial(open_labelled, cfg, given))

    def datamodule(self, cfg: Config) -> type[DataModule]:
        return FineTuningDataModule

    def overview(self, model: FineTuner) -> dict[str, str]:
        return {"Task": model.objective.describe()}

    def blank_targets(self, model: FineTuner, batch_size: int) -> dict[str, Any]:
        return model.objective.blank_targets(batch_size)

    def validation_details(self, model: FineTuner) -> list[dict[str, Any]]:
        return [model.scorer.findings(model.last_outcomes)]

    def summarise(
        self,
        model: FineTuner,
        work: WorkFolder,
        dataset: Dataset,
        metrics: dict[str, float],
        details: list[Any],
    ) -> tuple[dict[str, Any], list[str]]:
        """The head is read from the checkpoint, which has all of it under FSDP too."""
        assert dataset.stats.targets
        names = dataset.stats.targets.names
        findings = details[0] if details else {}
        state = checkpoints.read_checkpoint(work.last_checkpoint, ("state_dict/head.",))[
            "state_dict"
        ]
        head, outputs = model.objective.predictor(
            under(state, "head."), dataset.train, names, findings
        )
        write_head(work.path, {name: tensor.float() for name, tensor in head.items()}, outputs)
        entries = {"task": model.cfg.task, "classes": names, **findings}
        return entries, write_findings(work.path, metrics | entries) if findings else []
