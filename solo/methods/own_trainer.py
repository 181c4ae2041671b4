"""What a method needs in a user's own Trainer, and gets from our trainer in other ways."""

import math
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch.utils.data import DistributedSampler

from solo import distributed
from solo.config.auto import Length
from solo.config.checks import global_batch_size
from solo.errors import SoloError

_IN_PROGRESS_BAR = ("train_loss", "val_acc1")


class OwnTrainerCallback(Callback):
    """Gives the method the run's length, logs its metrics and fills its kNN bank.

    A method adds this callback by itself. `model` is always a `BaseMethod`.
    """

    def __init__(self) -> None:
        self.logged_step = 0
        self.validated_rows = 0

    def setup(self, trainer: Trainer, model: Any, stage: str) -> None:
        if model.cfg.sync_batchnorm:
            # Ours is in place. Lightning's would refuse the CPU and drop timm's activations.
            vars(trainer.strategy)["_layer_sync"] = None
        if stage == "fit" and not model.length_is_final:
            asked = replace(
                model.plan.asked, accumulate_grad_batches=trainer.accumulate_grad_batches
            )
            model.plan = replace(model.plan, asked=asked)
            batch = global_batch_size(asked, distributed.world_size())
            # The number of steps comes in `on_train_start`. Asking for it here would build the
            # loader early, before a stateful one has been restored.
            model.set_length(replace(model.length, global_batch_size=batch), final=False)

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        self.logged_step = model.step
        if not model.length_is_final:
            model.set_length(_trainers_length(trainer, model))

    def on_train_epoch_start(self, trainer: Trainer, model: Any) -> None:
        model.validation.bank.clear()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        model = pl_module
        if model.last_features is None:  # a subclass has replaced `training_step` altogether
            return
        if model.cfg.knn_eval.enabled and trainer.enable_validation:
            model.validation.add_to_bank(*model.last_features)
        model.last_features = None
        if model.step == self.logged_step:  # the gradient is still being accumulated
            return
        self.logged_step = model.step
        interval = max(vars(trainer)["log_every_n_steps"], 1)
        first_or_last = trainer.is_last_batch or model.step in (1, trainer.max_steps)
        if first_or_last or model.step % interval == 0:
            _log(model, model.step_log.reduce().metrics, on_step=True)

    def on_validation_batch_start(self, trainer: Trainer, model: Any, batch: Any, *_: Any) -> None:
        """A DistributedSampler repeats images until all ranks have as many. They must not count."""
        loaders = trainer.val_dataloaders
        loader = loaders[0] if isinstance(loaders, list) else loaders
        sampler = getattr(loader, "sampler", None)
        if isinstance(sampler, DistributedSampler):
            images: Any = sampler.dataset
            share = math.ceil((len(images) - sampler.rank) / sampler.num_replicas)
            model.unpadded_rows = share - self.validated_rows
            self.validated_rows += len(batch[-1])

    def on_validation_epoch_end(self, trainer: Trainer, model: Any) -> None:
        self.validated_rows = 0
        model.unpadded_rows = None
        _log(model, model.validation_metrics(), on_step=False)


def _trainers_length(trainer: Trainer, model: Any) -> Length:
    per_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
    if math.isfinite(per_epoch):
        per_epoch = math.ceil(per_epoch)
    limits = (trainer.max_steps, (trainer.max_epochs or -1) * per_epoch)
    total = model.cfg.max_steps or min((limit for limit in limits if limit > 0), default=math.inf)
    if not math.isfinite(total):
        raise SoloError("The schedules need a length: set max_steps in the config or the Trainer.")
    if not math.isfinite(per_epoch):
        per_epoch = total
    return Length(model.length.global_batch_size, int(per_epoch), int(total))


def _log(model: Any, metrics: dict[str, float], on_step: bool) -> None:
    """Every rank holds the same values already, so syncing them only quietens Lightning.

    NCCL can reduce them only on the model's device, and MPS has no float64.
    """
    like = next(model.parameters())
    dtype = torch.promote_types(like.dtype, torch.float32)
    for name, value in metrics.items():
        model.log(
            name,
            torch.tensor(value, dtype=dtype, device=like.device),
            prog_bar=name in _IN_PROGRESS_BAR,
            on_step=on_step,
            on_epoch=not on_step,
            batch_size=1,
            sync_dist=not on_step,
        )
