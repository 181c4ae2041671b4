"""The model of `solo finetune`."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from torch import Tensor

from solo import distributed
from solo.backbones.build import freeze_unused
from solo.batch import NO_LABEL, Batch, Output
from solo.config.declaration import Needs
from solo.config.fields import AUTO, Auto, Positive, Range, Size
from solo.config.schema import FINETUNE
from solo.errors import ConfigError
from solo.evaluation.scoring import Scorer
from solo.methods import BaseMethod
from solo.nn.precision import no_cast_cache
from solo.nn.pyramid import GROUPS
from solo.optim.schedule import peak_lr
from solo.plan.finetuning import SMALLEST_BATCH
from solo.tasks.finetuning.detection import Detection
from solo.tasks.finetuning.objective import Objective
from solo.tasks.finetuning.segmentation import Segmentation
from solo.tasks.finetuning.whole_image import Classes, Regression, SeveralLabels

OBJECTIVES: dict[str, type[Objective]] = {
    "classes": Classes,
    "multilabel": SeveralLabels,
    "regression": Regression,
    "segmentation": Segmentation,
    "detection": Detection,
}
_TASKS_OF_OPTIONS = {
    "channels": ("segmentation", "detection"),
    "scale": ("segmentation",),
    "max_boxes": ("detection",),
}
_JITTER = {"prob": 0.8, "brightness": 0.2, "contrast": 0.2, "saturation": 0.1, "hue": 0.02}


class FineTuner(BaseMethod):
    """A backbone with the head of its `task`. All that depends on the task is in `objective`."""

    @dataclass
    class Config:
        # The head's peak learning rate, which is not scaled. `optimizer.lr` is the backbone's.
        head_lr: Positive | Auto = AUTO
        # Draw uneven classes equally often, and raise the logits of those with few images. For
        # masks, weigh the loss so that rare classes count too.
        balance_classes: bool = True
        # For masks and boxes: the width of the feature pyramid, which is a multiple of 32.
        channels: Annotated[int, Range(2 * GROUPS, 2048)] | Auto = AUTO
        # For masks: the factor by which an image is resized before it is cut into tiles.
        scale: Annotated[float, Range(0, 64, open_low=True)] | Auto = AUTO
        # For boxes: the most that one image gets.
        max_boxes: Size | Auto = AUTO

    method_name = FINETUNE
    defaults = {
        "finetune": True,
        "augmentations": [
            {
                "rrc": {"crop_min_scale": AUTO},
                "color_jitter": _JITTER,
                "horizontal_flip": {"prob": 0.5},
            }
        ],
        "optimizer": {"global_batch_size": SMALLEST_BATCH},
        "gradient_clip_val": 10.0,
    }
    needs = Needs(labels=True, max_views=1)
    has_online_probe = False

    scorer: Scorer  # of the validation images, from the data module

    def build(self, cfg: Any) -> None:
        task = self.cfg.task
        if not self.cfg.data.num_classes:
            raise ConfigError("Fine-tuning needs images with targets: set data.train_path.")
        for name, tasks in _TASKS_OF_OPTIONS.items():
            if task not in tasks and getattr(cfg, name) != AUTO:
                raise ConfigError(
                    f"method_kwargs.{name} is for {' and '.join(tasks)}, and the task is {task}."
                )
        if cfg.channels != AUTO and cfg.channels % GROUPS:
            raise ConfigError(f"method_kwargs.channels must be a multiple of {GROUPS}.")
        if not self.cfg.backbone.train_last_blocks:
            self.backbone.requires_grad_().train()
            freeze_unused(self.backbone, self.spec)
        self.objective = OBJECTIVES[task](self.cfg, cfg)
        self.head = self.objective.new_head(self)
        if not (lr := peak_lr(self.cfg, self.length)):
            raise ConfigError(
                "optimizer.lr is 0. To train only the head, set backbone.frozen_share=1."
            )
        self.scale_rate(self.head, 1.0 if cfg.head_lr == AUTO else cfg.head_lr / lr)
        self.outcomes: dict[int, Any] = {}  # of this rank's images, during a validation
        self.last_outcomes: dict[int, Any] = {}  # of all images, in the last one

    def compute_loss(self, batch: Batch) -> Output:
        return self.objective.loss(self, batch)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """The backbone's `feats`. For answers, use `solo.predict` or an export."""
        with no_cast_cache():
            return {"feats": self.encode([images])[0]}

    def validation_step(self, batch: Batch | Sequence[Any], batch_idx: int = 0) -> None:
        batch = batch if isinstance(batch, Batch) else Batch.of(batch)
        answers = self.objective.answers(self, batch)
        indexes, labels = batch.indexes.tolist(), batch.targets.tolist()
        for answer, index, label in zip(answers, indexes, labels, strict=False):
            if label != NO_LABEL:
                self.outcomes[index] = self.scorer.outcome(index, answer)

    def validation_metrics(self) -> dict[str, float]:
        each = ChainMap(*distributed.gather_objects(self.outcomes))
        self.outcomes = {}
        self.last_outcomes = {i: each[i] for i in sorted(each)}
        return self.scorer.metrics(self.last_outcomes) if self.last_outcomes else {}
