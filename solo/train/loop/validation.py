"""A run's validation: Lightning's loop over the validation images, and what solo adds to it."""

import contextlib
import functools
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer

from solo import distributed
from solo.batch import NO_LABEL, Batch
from solo.data import skipping
from solo.data.guard import check_readable
from solo.errors import DataError, Interrupted
from solo.eval import scorecard
from solo.methods.callbacks import ValidationMetrics
from solo.terminal import say
from solo.train.loop.checkpointing import RunCheckpoint
from solo.train.loop.datamodule import BATCHES_BETWEEN_CHECKS, DataModule, StopCheck, eagerly
from solo.train.loop.state import RunState
from solo.train.loop.user_callbacks import Row


class RunValidation(ValidationMetrics):
    """Fills the kNN bank with unaugmented images, scores each image, and stops on a signal."""

    def __init__(self, state: RunState, data: DataModule, checkpoint: RunCheckpoint) -> None:
        super().__init__()
        self.state = state
        self.data = data
        self.checkpoint = checkpoint
        self.metrics: Row = {}  # of the last validation
        self.initial: Row = {}  # kNN before training, if this process has measured it
        self.outcomes = ""  # of its images, as `scorecard` takes them
        self.seen: list[torch.Tensor] = []  # the positions of this rank's images; -1 if unread
        self.while_validating = contextlib.ExitStack()

    def on_fit_start(self, trainer: Trainer, model: Any) -> None:
        self.data.prepare(self._stop_before_training)
        if self.state.validates and model.cfg.knn_eval.enabled and model.step == 0:
            self.run_without_hooks(model, self._stop_before_training)
            for name in ("val_knn_acc1", "val_knn_balanced_acc"):
                self.state.history.latest[f"initial_{name}"] = self.metrics[name]
            self.initial = {k: v for k, v in self.metrics.items() if k.startswith("val_knn_")}
            self.state.history.initial_outcomes = self.outcomes
            if distributed.rank() == 0:
                say(f"kNN accuracy before training: {self.metrics['val_knn_acc1']:.1f}%")

    def _stop_before_training(self) -> None:
        if self.state.agree_on_signal():
            raise Interrupted(self.state.signum, "Training had not started.")

    def run_without_hooks(self, model: Any, check_stop: StopCheck) -> None:
        """A validation where Lightning's loop has none: before training, or after its end."""

        def step(batch: Batch) -> None:
            model.validation_step(batch)
            self._note(batch)

        self._begin(model)
        self.data.run_over(self.data.in_order(self.data.val), step, check_stop)
        self._run_other_passes(model, check_stop)
        self._keep(model, model.validation_metrics())

    def on_validation_start(self, trainer: Trainer, model: Any) -> None:
        self.while_validating.enter_context(eagerly())
        self._begin(model)

    def on_validation_batch_end(
        self, trainer: Trainer, _: Any, outputs: Any, batch: Batch, batch_idx: int, *__: Any
    ) -> None:
        self._note(batch)
        if (batch_idx + 1) % BATCHES_BETWEEN_CHECKS == 0:
            self.checkpoint.stop_if_signalled(trainer)

    def on_validation_epoch_end(self, trainer: Trainer, model: Any) -> None:
        self._run_other_passes(model, functools.partial(self.checkpoint.stop_if_signalled, trainer))
        super().on_validation_epoch_end(trainer, model)
        self.while_validating.close()

    def on_exception(self, *_: Any) -> None:
        self.while_validating.close()

    def report(self, trainer: Trainer, model: Any, metrics: Row) -> None:
        self._keep(model, metrics)
        self.state.callback_metrics.publish(trainer, metrics)

    def _begin(self, model: Any) -> None:
        data = self.data
        self.seen = []
        if model.cfg.knn_eval.enabled:
            model.validation.leaves_one_out = data.bank is data.val
            labelled = [int((source.labels != NO_LABEL).sum()) for source in (data.bank, data.val)]
            model.validation.reserve(*labelled, data.run.validation_batch_size)
        if not model.cfg.sync_batchnorm:  # validate the statistics that will be saved
            distributed.copy_from_first_rank(list(model.buffers()))

    def _note(self, batch: Batch) -> None:
        self.seen.append(batch.indexes.masked_fill(batch.targets == NO_LABEL, NO_LABEL))

    def _run_other_passes(self, model: Any, check_stop: StopCheck) -> None:
        """As further loaders of Lightning's, these would reach the hooks of a user's callbacks."""
        data = self.data
        passes = data.other_passes()
        if model.cfg.knn_eval.enabled and data.bank is not data.val:
            passes.append((data.bank, model.bank_step))
        for source, step in passes:
            data.run_over(data.in_order(source), step, check_stop)

    def _keep(self, model: Any, metrics: Row) -> None:
        """Refuse metrics that rest on too few images, and note how each image fared."""
        has_classifier = model.cfg.data.num_classes and not model.cfg.backbone.mixes_weights
        if has_classifier and all(name.startswith("val_knn_") for name in metrics):
            raise self._nothing_readable("validation")
        if model.cfg.knn_eval.enabled and "val_knn_acc1" not in metrics:
            raise self._nothing_readable("labelled")
        own = torch.cat(self.seen).cpu().numpy() if self.seen else np.zeros(0, np.int64)
        own = own[own != NO_LABEL]
        hits = model.validation.knn_hits
        if len(hits) != len(own):  # kNN is off
            hits = np.zeros(len(own), bool)
        scored, hits = np.concatenate(distributed.gather_objects(np.stack([own, hits])), axis=1)
        key = self.data.dataset.guard.val_key
        labelled = int((self.data.val.labels != NO_LABEL).sum())
        check_readable(key, len(scored), labelled, model.cfg.data.max_skipped, "data.max_skipped")
        self.metrics = metrics
        self.outcomes = scorecard.outcomes(len(self.data.val), scored, hits)

    def scorecard(self) -> dict[str, Any]:
        """The last validation, beside guessing and the one before training."""
        before = self.state.history.initial_outcomes
        return scorecard.scorecard(self.data.val, self.outcomes, before)

    def _nothing_readable(self, which: str) -> DataError:
        skipped: skipping.Skipped = {}
        for of_one_rank in distributed.gather_objects(self.data.pipeline.skipped):
            skipped |= of_one_rank
        return skipping.too_many(skipped, f"None of the {which} images can be read.")
