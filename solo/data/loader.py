"""Finished batches on the device, from either executor."""

import contextlib
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from solo import distributed
from solo.batch import NO_LABEL, Batch
from solo.config import Config
from solo.config.fields import AUTO, known
from solo.data.augment import device as on_device
from solo.data.augment import kernels
from solo.data.augment.views import Augmented, Centred
from solo.data.dataset import decoder_for
from solo.data.decode.decoder import Decoder, UnreadableImage
from solo.data.order import Job, eval_jobs
from solo.data.render import RawBatch, Renderer
from solo.data.skipping import Skipped
from solo.data.sources.base import Source
from solo.data.workers import raw_batches
from solo.machine import usable_cores

RESIDENT_BYTES = 1 << 30  # a data set of one image size, up to this large, lives on the device
_CPU = torch.device("cpu")

Batches = Generator[Batch, None, None]


@dataclass
class Pipeline:
    """Turns jobs into normalised views. Only `executor` has any bearing on the pixels."""

    mean: list[float]
    std: list[float]
    decoder: Decoder
    executor: str = "workers"
    workers: int = 0
    start_method: str = AUTO
    device: torch.device = _CPU
    dtype: torch.dtype = torch.float32
    skipped: Skipped = field(default_factory=dict)  # what this rank has met

    @classmethod
    def of(cls, cfg: Config, device: torch.device = _CPU, workers: int = 0) -> "Pipeline":
        data = cfg.data
        dtype = torch.float64 if cfg.precision == "64-true" else torch.float32
        how = data.executor, workers, data.worker_start_method
        return cls(known(data.mean), known(data.std), decoder_for(cfg), *how, device, dtype)

    def training(self, source: Source, viewer: Augmented, jobs: Iterable[Job]) -> Batches:
        images = _resident(source, self.decoder) if self.executor == "device" else None
        if images is None:
            return self._ahead(self.streamed(source, viewer, jobs))
        return self._from_resident(images.to(self.device), source, viewer, jobs)

    def evaluation(
        self, source: Source, viewer: Centred, batch_size: int, indexes: np.ndarray | None = None
    ) -> Batches:
        """This rank's share of `indexes`, by default of the labelled images."""
        if indexes is None:
            indexes = np.flatnonzero(source.labels != NO_LABEL)
        jobs = eval_jobs(indexes, batch_size, distributed.rank(), distributed.world_size())
        return self.streamed(source, viewer, jobs)

    def streamed(self, source: Source, viewer: Augmented | Centred, jobs: Iterable[Job]) -> Batches:
        split = self.executor == "device" and isinstance(viewer, Augmented)
        renderer, pin = Renderer(source, viewer, self.decoder, split), self.device.type == "cuda"
        normalise = self._normaliser()
        raws = raw_batches(renderer, jobs, self.workers, self.start_method, pin)
        with contextlib.closing(raws):
            for raw in raws:
                self.skipped |= raw.skipped
                views = [self.send(view).permute(0, 3, 1, 2) for view in raw.views]
                if split and isinstance(viewer, Augmented):
                    views = self._recoloured([v.to(self.dtype) for v in views], raw, viewer)
                views = [normalise(view) for view in views]
                yield Batch(self.send(raw.indexes), views, self.send(raw.targets))

    def _recoloured(self, views: list[Tensor], raw: RawBatch, viewer: Augmented) -> list[Tensor]:
        rows = self.send(raw.rows.to(self.dtype))
        return list(map(on_device.recolour, views, rows, viewer.each))

    def _from_resident(
        self, images: Tensor, source: Source, viewer: Augmented, jobs: Iterable[Job]
    ) -> Batches:
        labels = torch.from_numpy(source.labels).long().to(self.device)
        normalise = self._normaliser()
        for job in jobs:
            sizes = np.tile(images.shape[2:], (len(job.indexes), 1))
            all_rows = self.send(torch.from_numpy(viewer.rows(job, sizes)).to(self.dtype))
            indexes = self.send(torch.from_numpy(job.indexes))
            chosen = images[indexes].to(self.dtype)
            views = [
                normalise(on_device.recolour(on_device.crop(chosen, rows, size), rows, view))
                for view, size, rows in zip(viewer.each, viewer.sizes, all_rows, strict=True)
            ]
            yield Batch(indexes, views, labels[indexes])

    def send(self, tensor: Tensor) -> Tensor:
        if self.device.type == "cuda":
            tensor = tensor.pin_memory()  # a copy from pageable memory would block the host
        return tensor.to(self.device, non_blocking=True)

    def _normaliser(self) -> "_Normaliser":
        mean, std = (torch.tensor(v, dtype=torch.float64) for v in (self.mean, self.std))
        scale, shift = (v.to(self.device, self.dtype) for v in (1 / (255 * std), -mean / std))
        return _Normaliser(scale, shift)

    def _ahead(self, batches: Batches) -> Batches:
        """On a GPU, copy and finish each batch on a second stream, beside the step before it.

        The host runs ahead of the device, so it queues this batch while that step still runs.
        """
        with contextlib.closing(batches):
            if self.device.type != "cuda":
                yield from batches
                return
            side = torch.cuda.Stream(self.device)
            while True:
                with torch.cuda.stream(side):
                    batch = next(batches, None)
                if batch is None:
                    return
                main = torch.cuda.current_stream(self.device)
                main.wait_stream(side)
                for tensor in (batch.indexes, batch.targets, *batch.views):
                    tensor.record_stream(main)
                yield batch


@dataclass
class _Normaliser:
    scale: Tensor
    shift: Tensor

    def __call__(self, view: Tensor) -> Tensor:
        """(B, C, H, W) from 0 to 255 -> normalised floats, channels last."""
        batch, channels, height, width = view.shape
        # Whole rows of pixels at a time: broadcasting over three channels is slow on a CPU.
        lines = view.permute(0, 2, 3, 1).reshape(-1, width * channels)
        scale, shift = self.scale.repeat(width), self.shift.repeat(width)
        if lines.is_cpu and (lines.dtype, scale.dtype) == (torch.uint8, torch.float32):
            levels, lines = lines, torch.empty(lines.shape, dtype=scale.dtype)
            kernels.normalise(*(t.numpy() for t in (levels, scale, shift, lines)))
        else:
            lines = lines.to(scale.dtype).mul_(scale).add_(shift)
        return lines.view(batch, height, width, channels).permute(0, 3, 1, 2)


def _resident(source: Source, decoder: Decoder) -> Tensor | None:
    """All the images as (N, C, H, W), if they are few, small, alike, 8-bit and readable."""
    try:
        shape = source.read(0, decoder).shape
        if len(source) * np.prod(shape) > RESIDENT_BYTES or max(shape[:2]) > 128:
            return None
        images = np.empty((len(source), *shape), np.uint8)
        for index in range(len(source)):
            image = source.read(index, decoder)
            if image.shape != shape or image.dtype != np.uint8:
                return None
            images[index] = image
    except UnreadableImage:
        return None
    return torch.from_numpy(images).permute(0, 3, 1, 2)


def worker_count(cfg: Config, device: torch.device, local_ranks: int) -> int:
    """`data.num_workers` for each rank."""
    asked = cfg.data.num_workers
    return default_workers(device, local_ranks) if asked == AUTO else int(asked)


def default_workers(device: torch.device, local_ranks: int = 1) -> int:
    """A CPU does better to alternate between loading and computing, with all its threads."""
    cores = usable_cores() // local_ranks
    return min(max(cores - 1, 1), 16) if device.type == "cuda" else 0
