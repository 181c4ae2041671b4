"""Fine-tuning's batches: views with their targets, and images as prediction will see them."""

import contextlib
from dataclasses import replace
from itertools import islice
from typing import cast

import numpy as np
import torch

from solo.batch import NO_LABEL, Batch
from solo.config.schema import ResolvedView
from solo.data import prefetch
from solo.data.augment.views import Augmented, ByPillow
from solo.data.dataset import Dataset
from solo.data.decode.decoder import UnreadableImage
from solo.data.loader import Batches
from solo.data.order import TrainOrder, eval_jobs
from solo.data.sources.base import Source
from solo.evaluation.scoring import Scorer
from solo.tasks.finetuning.model import FineTuner
from solo.tasks.finetuning.objective import COUNT, STEP_COUNT
from solo.tasks.finetuning.segmentation import PIXELS
from solo.train.loop.datamodule import DataModule
from solo.train.preparation import Run


class FineTuningDataModule(DataModule):
    def __init__(self, run: Run, dataset: Dataset) -> None:
        super().__init__(run, dataset)
        self.model = cast(FineTuner, run.model)
        self.model.objective.study(dataset.train)
        self.dataset = replace(self.dataset, mixture=self.model.objective.mixture(dataset.train))

    def augmented(self, views: list[ResolvedView]) -> Augmented:
        return self.model.objective.view_set(views, self.dataset.train)

    def shuffled(self, order: TrainOrder) -> Batches:
        """A step's batches are made together, since its loss is a mean over the items of all."""
        with contextlib.closing(super().shuffled(order)) as batches:
            while step := list(islice(batches, order.parts)):
                if COUNT in step[0].extras:
                    count = sum(batch.extras[COUNT] for batch in step)
                    for batch in step:
                        batch.extras[STEP_COUNT] = count
                yield from step

    def in_order(self, source: Source) -> Batches:
        """The model is then ready to score these images."""
        assert self.dataset.stats.targets
        self.model.scorer = Scorer(self.run.cfg.task, source, self.dataset.stats.targets.names)
        if self.run.cfg.task == "segmentation":
            return self._whole_images(source)
        spec = self.run.plan.spec
        view_set = ByPillow(spec.input_shape, self.run.cfg.data.fit, spec.crop_pct, None)
        if self.run.cfg.task == "detection":  # which needs the images' sizes, so none is kept
            return self.pipeline.evaluation(source, view_set, self.run.validation_batch_size)
        return self.pipeline.validation(source, view_set, self.run.validation_batch_size)

    def _whole_images(self, source: Source) -> Batches:
        """One at a time and on the host, whatever their size. The batch's view is blank."""
        pipeline, layout = self.pipeline, self.run.layout
        jobs = eval_jobs(np.arange(len(source)), 1, layout.rank, layout.world_size)
        shape = (1, len(pipeline.mean), *self.run.plan.spec.input_shape)
        blank = torch.zeros(shape, dtype=pipeline.dtype, device=pipeline.device)
        with contextlib.closing(iter(prefetch.Prefetcher(source, jobs))) as fetched:
            for job in fetched:
                images = []
                try:
                    images = [
                        source.read(index, pipeline.decoder) for index in job.indexes.tolist()
                    ]
                except UnreadableImage as error:
                    pipeline.skipped[error.name] = error.reason
                indexes = pipeline.send(torch.from_numpy(job.indexes))
                labels = torch.full_like(indexes, 0 if images else NO_LABEL)
                yield Batch(indexes, [blank], labels, extras={PIXELS: images})
