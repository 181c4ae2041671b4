"""A linear evaluation's batches, from features that are extracted once."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from solo import distributed
from solo.batch import NO_LABEL, Batch
from solo.data.loader import Batches
from solo.data.order import Job, eval_jobs
from solo.data.sources.base import Source
from solo.nn.precision import widened
from solo.train.loop.datamodule import DataModule

_VALIDATED_AT_A_TIME = 4096


class PrecomputedDataModule(DataModule):
    """Every rank extracts its share, and then holds all the features in host memory."""

    tables: dict[int, tuple[Tensor, Tensor]]  # id(source) -> (features, labels)

    def prepare(self, trainer: Trainer, stop: Callable[[], int]) -> bool:
        self.tables, model = {}, self.run.model
        for source in filter(None, (self.dataset.train, self.dataset.val)):
            dtype = widened(next(model.parameters())).dtype
            feats = torch.zeros(len(source), model.features_dim, dtype=dtype)
            labels = torch.full((len(source),), NO_LABEL)

            def keep(batch: Batch, feats: Tensor = feats, labels: Tensor = labels) -> None:
                parts = batch.indexes, widened(model.encode(batch.views)[0]), batch.targets
                indexes, rows, targets = (distributed.gather_uneven(p).cpu() for p in parts)
                read = targets != NO_LABEL
                feats[indexes[read]], labels[indexes[read]] = rows[read], targets[read]

            if not self.run_over(super().in_order(source), keep, trainer, stop):
                return False
            self.tables[id(source)] = feats, labels
        return True

    def shuffled(self, jobs: Iterable[Job]) -> Batches:
        return self._looked_up(self.dataset.train, jobs)

    def in_order(self, source: Source) -> Batches:
        layout, indexes = self.run.layout, np.arange(len(source))
        jobs = eval_jobs(indexes, _VALIDATED_AT_A_TIME, layout.rank, layout.world_size)
        return self._looked_up(source, jobs)

    def _looked_up(self, source: Source, jobs: Iterable[Job]) -> Batches:
        for job in jobs:
            indexes = torch.from_numpy(job.indexes)
            feats, labels = (table[indexes] for table in self.tables[id(source)])
            send = self.pipeline.send
            yield Batch(send(indexes), [send(feats)], send(labels))
