"""The batches of a run, for training and for validation."""

import contextlib
from collections.abc import Callable, Iterator
from itertools import islice

import torch
from lightning.pytorch import Trainer

from solo import distributed
from solo.batch import NO_LABEL, Batch
from solo.data.dataset import Dataset
from solo.data.loader import Pipeline, worker_count
from solo.data.order import TrainOrder
from solo.data.recipes import Augmented, Centred
from solo.train.plan import Plan

_BATCHES_BETWEEN_CHECKS = 16


class Feed:
    """One stream from the current step to the last, which Lightning sees an epoch at a time.

    The workers therefore start once, and read ahead across the end of an epoch.
    """

    def __init__(self, plan: Plan, dataset: Dataset) -> None:
        self.plan, self.dataset = plan, dataset
        cfg, length, layout = plan.cfg, plan.length, plan.layout
        device = torch.device(layout.device)
        self.pipeline = Pipeline.of(cfg, device, worker_count(cfg, device, layout.local_size))
        steps, parts = range(plan.model.step, length.total_steps), cfg.accumulate_grad_batches
        sizes = len(dataset.train), length.global_batch_size
        order = TrainOrder(cfg.seed, *sizes, steps, parts, layout.rank, layout.world_size)
        recipe = Augmented(cfg.augmentations, cfg.seed)
        self.batches = self.pipeline.training(dataset.train, recipe, order)

    def __len__(self) -> int:
        return self.plan.length.steps_per_epoch * self.plan.cfg.accumulate_grad_batches

    def __iter__(self) -> Iterator[Batch]:
        done = self.plan.model.step * self.plan.cfg.accumulate_grad_batches % len(self)
        yield from islice(self.batches, len(self) - done)

    def close(self) -> None:
        self.batches.close()

    def validate(self, trainer: Trainer, stop: Callable[[], int]) -> dict[str, float] | None:
        """The metrics, or None if `stop` asked for that first. Every rank must call it."""
        model, cfg = self.plan.model, self.plan.cfg
        assert self.dataset.val is not None
        passes = [(self.dataset.val, model.validation_step)]
        if cfg.knn_eval.enabled:
            passes.append((self.dataset.train, model.bank_step))  # type: ignore[arg-type]
        if not cfg.sync_batchnorm:  # validate the statistics that will be saved
            distributed.copy_from_first_rank(list(model.buffers()))
        recipe = Centred(model.spec.input_size, model.spec.crop_pct)
        batch_size = min(self.plan.local_batch_size, cfg.optimizer.micro_batch_size or 2**31)
        modes = {module: module.training for module in model.modules()}
        model.eval()
        try:
            for source, step in passes:
                batches = self.pipeline.evaluation(source, recipe, batch_size)
                # Uneven batches are not worth a compiled graph each.
                eager = torch.compiler.set_stance("force_eager")
                with contextlib.closing(batches), torch.no_grad(), eager:
                    for number, batch in enumerate(batches, 1):
                        with trainer.precision_plugin.forward_context():
                            step(batch if len(batch.indexes) else _placeholder(batch))
                        if number % _BATCHES_BETWEEN_CHECKS == 0 and stop():
                            return None
            return model.validation_metrics()
        finally:
            for module, training in modes.items():
                module.training = training


def _placeholder(empty: Batch) -> Batch:
    """A blank image without a label: under FSDP, a rank with no images must still run the net."""
    none = empty.targets.new_full((1,), NO_LABEL)
    return Batch(none, [view.new_zeros((1, *view.shape[1:])) for view in empty.views], none)
