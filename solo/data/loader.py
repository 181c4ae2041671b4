"""Finished batches on the device, from either executor."""

import contextlib
import math
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from solo import distributed
from solo.batch import NO_LABEL, Batch, Geometry
from solo.config.fields import AUTO
from solo.config.schema import Config, ResolvedConfig
from solo.data import resident
from solo.data.augment import draws
from solo.data.augment.executor import DeviceAugmentation
from solo.data.augment.normalise import Normaliser
from solo.data.augment.transforms import own_transforms
from solo.data.augment.views import Augmented, ByPillow, Centred, Tiled, ViewSet
from solo.data.dataset import decoder_for
from solo.data.decode.decoder import Decoder
from solo.data.order import Job, eval_jobs
from solo.data.partners import Partners
from solo.data.prefetch import Prefetcher
from solo.data.render import RawBatch, Renderer
from solo.data.skipping import Skipped
from solo.data.sources.base import Source
from solo.data.sources.targets import Masks
from solo.data.tiles import TileRenderer
from solo.data.transformed import TransformRenderer
from solo.data.workers import raw_batches
from solo.errors import log
from solo.machine import cores_for_rank

_CPU = torch.device("cpu")
_MOST_DEFAULT_WORKERS = 16

Batches = Generator[Batch, None, None]


@dataclass
class Pipeline:
    """Turns jobs into normalised views.

    `executor` and `compile` change the pixels by rounding. The other settings do not change them.
    """

    mean: list[float]
    std: list[float]
    decoder: Decoder
    executor: str = "workers"
    workers: int = 0
    start_method: str = AUTO
    device: torch.device = _CPU
    dtype: torch.dtype = torch.float32
    skipped: Skipped = field(default_factory=dict)  # the unreadable images that this rank has met
    compile: bool = False  # the `device` executor's augmentation, with torch.compile
    local_ranks: int = 1  # on this node, whose workers share its /dev/shm
    group_views: float = 0.0  # as `data.group_views`
    same_class_views: bool = False  # as `data.same_class_views`, if the method learns from labels
    transform: Any = None  # the caller's own, which then makes training's views
    reads_masks: bool = False  # training's batches then have the regions of images with masks
    _kept: dict[tuple[Source, ViewSet, int], resident.KeptBatches] = field(
        default_factory=dict, init=False, repr=False
    )
    _resident: dict[Source, Tensor | None] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(
        cls,
        cfg: ResolvedConfig,
        device: torch.device = _CPU,
        workers: int = 0,
        *,
        compile: bool = False,
        local_ranks: int = 1,
        transform: Any = None,
    ) -> "Pipeline":
        return cls(
            mean=cfg.data.mean,
            std=cfg.data.std,
            decoder=decoder_for(cfg),
            executor=cfg.data.executor,
            workers=workers,
            start_method=cfg.data.worker_start_method,
            device=device,
            dtype=torch.float64 if cfg.precision == "64-true" else torch.float32,
            compile=compile,
            local_ranks=local_ranks,
            group_views=cfg.data.group_views,
            same_class_views=cfg.data.same_class_views and cfg.method_class.needs.labels,
            transform=transform,
            reads_masks=cfg.method_class.needs.masks,
        )

    def training(self, source: Source, view_set: Augmented, jobs: Iterable[Job]) -> Batches:
        if len(source.companions) >= len(view_set.shapes):
            log.warning(
                f"The dataset gives {1 + len(source.companions)} images for each sample, but only "
                f"the first {len(view_set.shapes)} are used, since there are no more views."
            )
        needs_workers = source.companions or self._with_regions(source) or view_set.makes_targets
        if self.executor == "device" and not needs_workers:
            if source not in self._resident:  # each stage of `view_schedule` comes here
                images = resident.load_training_images(source, self.decoder)
                self._resident[source] = None if images is None else images.to(self.device)
            images = self._resident[source]
            if images is not None:
                return self._from_resident(images, source, view_set, jobs)
        return self._on_side_stream(self.streamed(source, view_set, jobs))

    def evaluation(
        self, source: Source, view_set: ViewSet, batch_size: int, indexes: np.ndarray | None = None
    ) -> Batches:
        """This rank's share of `indexes`, by default of the labelled images."""
        return self.streamed(source, view_set, _evaluation_jobs(source, batch_size, indexes))

    def validation(self, source: Source, view_set: Centred | ByPillow, batch_size: int) -> Batches:
        """As `evaluation`, for a set that is read again and again.

        The views of the first whole pass stay on the device if they fit into what is left of
        `RESIDENT_EVALUATION_BYTES`. Later passes then start no workers and decode nothing.
        """
        normalise = self._normaliser()
        key = (source, view_set, batch_size)
        if key in self._kept:
            for raw in self._kept[key].batches:
                self.skipped |= raw.skipped
                yield Batch(raw.indexes.clone(), _normalised(raw, normalise), raw.targets.clone())
            return
        jobs = _evaluation_jobs(source, batch_size)
        room = resident.RESIDENT_EVALUATION_BYTES - sum(k.nbytes for k in self._kept.values())
        count = sum(len(job.indexes) for job in jobs)
        if count * math.prod(view_set.shapes[0]) * len(self.mean) > room:
            yield from self.streamed(source, view_set, jobs)
            return
        kept = resident.KeptBatches(room, count)
        with contextlib.closing(self._rendered(source, view_set, jobs)) as raws:
            for raw in raws:
                kept.add(raw)
                yield Batch(raw.indexes, _normalised(raw, normalise), raw.targets)
        if kept.fits:
            self._kept[key] = kept

    def streamed(self, source: Source, view_set: ViewSet, jobs: Iterable[Job]) -> Batches:
        """Batches that are decoded and cropped on the CPU as they are needed."""
        normalise = self._normaliser()
        augment = None
        if self.executor == "device" and isinstance(view_set, Augmented):
            augment = DeviceAugmentation(view_set, normalise, crops=False, compile=self.compile)
        raws = self._rendered(source, view_set, jobs, crop_only=augment is not None)
        with contextlib.closing(raws):
            for raw in raws:
                if augment:
                    views = augment(raw.views, self.send(raw.rows.to(self.dtype)))
                else:
                    views = _normalised(raw, normalise)
                geometry = self._geometry(raw.rows, raw.regions) if raw.rows.ndim == 3 else None
                extras = self._extras(
                    source, raw.shown if isinstance(view_set, Augmented) else None
                )
                extras |= {name: self.send(made) for name, made in (raw.extras or {}).items()}
                yield Batch(raw.indexes, views, raw.targets, geometry, extras=extras)

    def send(self, tensor: Tensor) -> Tensor:
        if self.device.type == "cuda":
            tensor = tensor.pin_memory()  # a copy from pageable memory would block the host
        return tensor.to(self.device, non_blocking=True)

    def _rendered(
        self, source: Source, view_set: ViewSet, jobs: Iterable[Job], crop_only: bool = False
    ) -> Generator[RawBatch, None, None]:
        """Raw batches whose indexes, views and targets are on the device."""
        renderer = self._renderer(source, view_set, crop_only)
        prefetcher = Prefetcher(source, jobs, self.local_ranks, self.workers > 0)
        renderer.fetches = prefetcher.leaves_to_workers
        fetched = iter(prefetcher)
        raws = raw_batches(
            renderer,
            fetched,
            self.workers,
            self.start_method,
            pin=self.device.type == "cuda",
            local_ranks=self.local_ranks,
        )
        with contextlib.closing(fetched), contextlib.closing(raws):
            for raw in raws:
                self.skipped |= raw.skipped
                yield raw._replace(
                    indexes=self.send(raw.indexes),
                    views=[self.send(view) for view in raw.views],
                    targets=self.send(raw.targets),
                )

    def _renderer(self, source: Source, view_set: ViewSet, crop_only: bool) -> Renderer:
        if isinstance(view_set, Tiled | ByPillow):
            return TileRenderer(source, view_set, self.decoder, Partners(source))
        if not isinstance(view_set, Augmented):
            return Renderer(source, view_set, self.decoder, Partners(source))
        partners = Partners(source, view_set.seed, self.group_views, self.same_class_views)
        if self.transform is None:
            with_regions = self._with_regions(source)
            return Renderer(source, view_set, self.decoder, partners, crop_only, with_regions)
        transforms = own_transforms(self.transform)
        return TransformRenderer(source, view_set, self.decoder, partners, transforms=transforms)

    def _from_resident(
        self, images: Tensor, source: Source, view_set: Augmented, jobs: Iterable[Job]
    ) -> Batches:
        labels = torch.from_numpy(source.labels).long().to(self.device)
        augment = DeviceAugmentation(view_set, self._normaliser(), crops=True, compile=self.compile)
        partners = Partners(source, view_set.seed, self.group_views, self.same_class_views)
        for job in jobs:
            sizes = np.tile(images.shape[1:3], (len(job.indexes), 1))
            rows = torch.from_numpy(view_set.rows(job, sizes))
            indexes = self.send(torch.from_numpy(job.indexes))
            pixels = [images[indexes]] * len(rows)
            for origin in partners.origins(job, len(rows))[1:]:
                others = images[self.send(torch.from_numpy(origin.indexes))]
                for number in origin.views:
                    pixels[number] = others
                    rows[number, :, draws.IMAGE_NUMBER] = torch.from_numpy(origin.image_numbers)
            views = augment(pixels, self.send(rows.to(self.dtype)))
            extras = self._extras(source, job.indexes)
            yield Batch(indexes, views, labels[indexes], self._geometry(rows), extras=extras)

    def _extras(self, source: Source, shown: np.ndarray | None) -> dict[str, Any]:
        if source.extras is None or shown is None:
            return {}
        return source.extras.batch(shown, self.dtype, self.send)

    def _with_regions(self, source: Source) -> bool:
        return self.reads_masks and isinstance(source.targets, Masks)

    def _geometry(self, rows: Tensor, regions: Tensor | None = None) -> Geometry:
        """From the (V, B, columns) parameters on the host, in one copy to the device."""
        table = self.send(rows.int())
        return Geometry(
            boxes=table[..., draws.TOP : draws.WIDTH + 1],
            flips=table[..., draws.FLIP : draws.TRANSPOSE + 1],
            image_sizes=table[..., draws.IMAGE_HEIGHT : draws.IMAGE_WIDTH + 1],
            image_numbers=table[..., draws.IMAGE_NUMBER],
            regions=None if regions is None else self.send(regions),
        )

    def _normaliser(self) -> Normaliser:
        return Normaliser.of(self.mean, self.std, self.device, self.dtype)

    def _on_side_stream(self, batches: Batches) -> Batches:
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
                for leaf in tree_leaves(batch):
                    if isinstance(leaf, Tensor):
                        leaf.record_stream(main)
                yield batch


def _normalised(raw: RawBatch, normalise: Normaliser) -> list[Tensor]:
    """V × (B, C, H, W), channels last."""
    return [normalise(view).permute(0, 3, 1, 2) for view in raw.views]


def _evaluation_jobs(
    source: Source, batch_size: int, indexes: np.ndarray | None = None
) -> list[Job]:
    if indexes is None:
        indexes = np.flatnonzero(source.labels != NO_LABEL)
    return eval_jobs(indexes, batch_size, distributed.rank(), distributed.world_size())


def worker_count(cfg: Config, device: torch.device, local_ranks: int) -> int:
    """`data.num_workers` for each rank."""
    asked = cfg.data.num_workers
    return default_workers(device, local_ranks) if asked == AUTO else int(asked)


def default_workers(device: torch.device, local_ranks: int = 1) -> int:
    """On a GPU, one for each of the rank's cores but one.

    A CPU does better with none: it alternates between loading and computing, with all its threads.
    """
    if device.type != "cuda":
        return 0
    cores = cores_for_rank(local_ranks)
    return min(max(cores - 1, 1), _MOST_DEFAULT_WORKERS)
