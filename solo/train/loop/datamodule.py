"""The batches of a run, for training and for validation."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import torch
from lightning.pytorch import Trainer

from solo import distributed
from solo.batch import NO_LABEL, Batch
from solo.data.augment.views import Augmented, Centred
from solo.data.dataset import Dataset
from solo.data.loader import Batches, Pipeline, worker_count
from solo.data.order import Job, TrainOrder
from solo.data.sources.base import Source
from solo.train.output.console import counted
from solo.train.preparation import Run

_BATCHES_BETWEEN_CHECKS = 16

Step = Callable[[Batch], None]


class DataModule:
    """One stream from the current step to the last, which Lightning sees an epoch at a time.

    The workers therefore start once, and read ahead across the end of an epoch.
    """

    def __init__(self, run: Run, dataset: Dataset) -> None:
        self.run, self.dataset = run, dataset
        cfg, length, layout = run.cfg, run.length, run.layout
        device = torch.device(layout.device)
        self.pipeline = Pipeline.of(cfg, device, worker_count(cfg, device, layout.local_size))
        steps, parts = range(run.model.step, length.total_steps), cfg.accumulate_grad_batches
        sizes = len(dataset.train), length.global_batch_size
        order = TrainOrder(cfg.seed, *sizes, steps, parts, layout.rank, layout.world_size)
        self.batches = self.shuffled(order)

    def __len__(self) -> int:
        return self.run.length.steps_per_epoch * self.run.cfg.accumulate_grad_batches

    def __iter__(self) -> Iterator[Batch]:
        done = self.run.model.step * self.run.cfg.accumulate_grad_batches % len(self)
        yield from islice(self.batches, len(self) - done)

    def close(self) -> None:
        self.batches.close()

    def prepare(self, trainer: Trainer, stop: Callable[[], int]) -> bool:
        """Work before the first batch, with the model on its device. False if `stop` cut it."""
        return True

    def shuffled(self, jobs: Iterable[Job]) -> Batches:
        viewer = Augmented(self.run.cfg.augmentations, self.run.cfg.seed)
        return self.pipeline.training(self.dataset.train, viewer, jobs)

    def in_order(self, source: Source) -> Batches:
        spec, chunk = self.run.model.spec, self.run.cfg.optimizer.micro_batch_size
        size = min(self.run.local_batch_size, chunk or 2**31)
        return self.pipeline.evaluation(source, Centred(spec.input_size, spec.crop_pct), size)

    def validate(self, trainer: Trainer, stop: Callable[[], int]) -> dict[str, float] | None:
        """The metrics, or None if `stop` asked for that first. Every rank must call it."""
        model, cfg = self.run.model, self.run.cfg
        assert self.dataset.val is not None
        passes: list[tuple[Source, Step]] = [(self.dataset.val, model.validation_step)]
        if cfg.knn_eval.enabled:
            passes.append((self.dataset.train, model.bank_step))
        if not cfg.sync_batchnorm:  # validate the statistics that will be saved
            distributed.copy_from_first_rank(list(model.buffers()))
        if all(self.run_over(self.in_order(s), step, trainer, stop) for s, step in passes):
            return model.validation_metrics()
        return None

    def run_over(
        self, batches: Batches, step: Step, trainer: Trainer, stop: Callable[[], int]
    ) -> bool:
        """Call `step` on each batch, in eval mode. False if `stop` asked for an end first."""
        modes = {module: module.training for module in self.run.model.modules()}
        self.run.model.eval()
        eager = torch.compiler.set_stance("force_eager")  # uneven batches would each get a graph
        shown = self.run.cfg.enable_progress_bar and self.run.layout.rank == 0
        try:
            with contextlib.closing(batches), torch.no_grad(), eager:
                for number, batch in enumerate(counted(batches, "Evaluating", shown), 1):
                    with trainer.precision_plugin.forward_context():
                        step(batch if len(batch.indexes) else _placeholder(batch))
                    if number % _BATCHES_BETWEEN_CHECKS == 0 and stop():
                        return False
            return True
        finally:
            for module, training in modes.items():
                module.training = training


def _placeholder(empty: Batch) -> Batch:
    """A blank image without a label: under FSDP, a rank with no images must still run the net."""
    none = empty.targets.new_full((1,), NO_LABEL)
    return Batch(none, [view.new_zeros((1, *view.shape[1:])) for view in empty.views], none)
