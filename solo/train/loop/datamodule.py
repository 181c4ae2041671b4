"""The batches of a run, for training and for validation."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any, NoReturn

import numpy as np
import torch
from lightning.pytorch import LightningDataModule

from solo import distributed, rng
from solo.backbones.families.base import probing
from solo.batch import NO_LABEL, Batch
from solo.config.auto import limited
from solo.config.schema import ResolvedView
from solo.data.augment.views import Augmented, Centred, Whole
from solo.data.dataset import Dataset
from solo.data.loader import Batches, Pipeline, worker_count
from solo.data.order import TrainOrder, Window
from solo.data.sources.base import Source, Subset
from solo.errors import StorageError
from solo.plan.stages import steps_by_stage
from solo.progress import counted
from solo.train.compiling.compile import wants_compiled_augmentation
from solo.train.preparation import Run
from solo.train.view_cache import ViewCache

BATCHES_BETWEEN_CHECKS = 16  # for a stopping signal, outside training

Step = Callable[[Batch], None]
StopCheck = Callable[[], None]  # raises Interrupted if any rank has received a signal


@dataclass
class _TrainLoader:
    """Gives Lightning one stream of batches, an epoch at a time."""

    batches: Batches
    per_epoch: int

    def __len__(self) -> int:
        return self.per_epoch

    def __iter__(self) -> Iterator[Batch]:
        return islice(self.batches, self.per_epoch)


@dataclass
class _ValLoader:
    """With a length, Lightning would not read a pass to its end, where the pipeline keeps it."""

    one_pass: Callable[[], Iterator[Batch]]

    def __iter__(self) -> Iterator[Batch]:
        return self.one_pass()


class DataModule(LightningDataModule):
    """Training reads one stream, from the current step to the last.

    The workers therefore start once for each stage of `view_schedule`, and read ahead across the
    end of an epoch.
    """

    def __init__(self, run: Run, dataset: Dataset) -> None:
        super().__init__()
        self.run = run
        self.dataset = _with_limited_validation(dataset, run)
        cfg = run.cfg
        layout = run.layout
        device = torch.device(layout.device)
        self.pipeline = Pipeline.of(
            cfg,
            device,
            worker_count(cfg, device, layout.local_size),
            compile=wants_compiled_augmentation(run.model, layout),
            local_ranks=layout.local_size,
            transform=run.objects.transform,
        )
        self.cache: ViewCache | None = None
        self._window = Window.over(dataset.train, cfg.data.shuffle_window)
        self._streams = contextlib.ExitStack()
        # All ranks call it, between two steps, when one of them cannot read its images.
        self.stop_for: Callable[[StorageError], NoReturn] = _raise
        sources = (dataset.train, dataset.val, dataset.bank)
        self._is_remote = any(source is not None and source.remote_bytes for source in sources)

    @property
    def val(self) -> Source:
        assert self.dataset.val is not None
        return self.dataset.val

    @property
    def bank(self) -> Source:
        """The images among which kNN looks for neighbours."""
        return self.dataset.bank or self.dataset.train

    @property
    def order(self) -> TrainOrder:
        """Of the whole run."""
        run = self.run
        return TrainOrder(
            run.cfg.seed,
            size=len(self.dataset.train),
            global_batch_size=run.length.global_batch_size,
            steps=range(run.length.total_steps),
            parts=run.cfg.accumulate_grad_batches,
            rank=run.layout.rank,
            ranks=run.layout.world_size,
            steps_per_epoch=run.length.steps_per_epoch,
            fixed_views=run.cfg.data.fixed_views,
            window=self._window,
            mixture=self.dataset.mixture,
        )

    def train_dataloader(self) -> _TrainLoader:
        """Lightning asks for it once, after it has loaded the model's step."""
        run = self.run
        order = replace(self.order, steps=range(run.model.step, run.length.total_steps))
        steps = self._guarded(self.shuffled(order), run.cfg.accumulate_grad_batches)
        batches = self._streams.enter_context(contextlib.closing(steps))
        return _TrainLoader(batches, run.length.steps_per_epoch * run.cfg.accumulate_grad_batches)

    def val_dataloader(self) -> _ValLoader:
        return _ValLoader(lambda: self._evaluated(self.in_order(self.val)))

    def close(self) -> None:
        self._streams.close()

    def prepare(self, check_stop: StopCheck) -> None:
        """Work before the first batch, with the model on its device."""

    def shuffled(self, order: TrainOrder) -> Batches:
        stages = self.run.model.view_stages
        for stage, steps in steps_by_stage(stages, order.steps, self.run.length.total_steps):
            view_set = self.augmented(stage.views)
            jobs = replace(order, steps=steps)
            batches = self.pipeline.training(self.dataset.train, view_set, jobs)
            with contextlib.closing(batches):
                for batch, job in zip(batches, jobs, strict=True):
                    if self.cache:
                        batch.cached = self.cache.lookup(job, self.pipeline.send)
                    yield batch

    def augmented(self, views: list[ResolvedView]) -> Augmented:
        return Augmented(views, self.run.cfg.seed)

    def in_order(self, source: Source) -> Batches:
        """This rank's share of the labelled images, for a validation."""
        return self.pipeline.validation(source, self.centred, self.run.validation_batch_size)

    @property
    def centred(self) -> Centred:
        spec = self.run.plan.spec
        if self.run.cfg.data.fit == "whole":
            return Whole(spec.size)
        return Centred(spec.size, spec.crop_pct)

    def other_passes(self) -> list[tuple[Source, Step]]:
        """More images that each validation has to pass through the model, each with its step."""
        return []

    def run_over(self, batches: Batches, step: Step, check_stop: StopCheck) -> None:
        """Call `step` on each batch as Lightning's validation loop would, but without its hooks."""
        assert self.trainer
        evaluated = contextlib.closing(self._evaluated(batches))
        with evaluated as batches, probing(self.run.model), eagerly():
            for number, batch in enumerate(batches, 1):
                with self.trainer.precision_plugin.forward_context():
                    step(batch)
                if number % BATCHES_BETWEEN_CHECKS == 0:
                    check_stop()

    def _evaluated(self, batches: Batches) -> Batches:
        shown = self.run.cfg.enable_progress_bar and self.run.layout.rank == 0
        with contextlib.closing(self._guarded(batches)) as guarded:
            for batch in counted(guarded, "Evaluating", shown):
                yield batch if len(batch.indexes) else _placeholder(batch)

    def _guarded(self, batches: Batches, per_step: int = 1) -> Batches:
        """`batches`, with a StorageError turned into a call of `stop_for`.

        Even half a step changes BatchNorm's statistics. So a step on images from a bucket starts
        only once every rank holds all its batches. Local images do not pay for that, and their
        error is raised as it is unless it finds a single process between two steps.
        """
        with contextlib.closing(batches):
            for number in count():
                error = None
                try:
                    ready = deque(islice(batches, per_step if self._is_remote else 1))
                except StorageError as own:
                    if not self._is_remote and (distributed.world_size() > 1 or number % per_step):
                        raise
                    error = own
                if self._is_remote:
                    error = distributed.first_error(error)
                if error:
                    self.stop_for(error)
                if not ready:
                    return
                while ready:
                    yield ready.popleft()


def _raise(error: StorageError) -> NoReturn:
    raise error


def eagerly() -> contextlib.AbstractContextManager[Any]:
    """Evaluation is not compiled, since its uneven batches would each get a graph."""
    return torch.compiler.set_stance("force_eager")


def _with_limited_validation(dataset: Dataset, run: Run) -> Dataset:
    if dataset.val is None or run.cfg.limit_val_batches is None:
        return dataset
    size = limited(len(dataset.val), run.cfg.limit_val_batches, run.length.global_batch_size)
    chosen = rng.permutation(rng.key("limit_val_batches"), len(dataset.val))[:size]
    val = Subset(dataset.val, np.sort(chosen))
    return replace(dataset, val=val, bank=val if dataset.bank is dataset.val else dataset.bank)


def _placeholder(empty: Batch) -> Batch:
    """A blank image without a label: under FSDP, a rank with no images must still run the net."""
    none = empty.targets.new_full((1,), NO_LABEL)
    return Batch(none, [view.new_zeros((1, *view.shape[1:])) for view in empty.views], none)
