"""Reading a batch, decoding each image once and making its views."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from solo import progress
from solo.batch import NO_LABEL
from solo.data import prefetch, skipping
from solo.data.augment import draws, kernels
from solo.data.augment.views import Augmented, Centred, ViewSet
from solo.data.decode.decoder import Decoder, Picture, UnreadableImage
from solo.data.decode.values import full_scale
from solo.data.order import Job
from solo.data.partners import Origin, Partners
from solo.data.regions import regions_of
from solo.data.sources.base import Source

_THREADED_ABOVE = 128 * 128  # pixels; a smaller image is done before a thread could take it


class RawBatch(NamedTuple):
    indexes: Tensor
    views: list[Tensor]  # V × (B, H, W, C) from 0 to 255: uint8, or float32 for deeper images
    targets: Tensor
    rows: Tensor  # (V, B, columns)
    skipped: skipping.Skipped
    regions: Tensor | None = None  # as in Geometry
    shown: np.ndarray | None = None  # `indexes`, with stand-ins for the unreadable images
    extras: dict[str, Tensor] | None = None  # the view set's `targets`


@dataclass(eq=False)
class Renderer:
    """Job -> RawBatch. With `crop_only`, colour and blur are left to the device."""

    source: Source
    view_set: ViewSet
    decoder: Decoder
    partners: Partners
    crop_only: bool = False
    with_regions: bool = False
    fetches: bool = field(default=False, init=False)  # whether `fetch` is its worker's task

    @property
    def channels(self) -> int:
        return self.decoder.channels or 3

    @property
    def bytes_per_image(self) -> int:
        """Of all views of an 8-bit image."""
        return self.channels * sum(height * width for height, width in self.view_set.shapes)

    def compile_kernels(self) -> None:
        """Compile, or load from numba's cache, the kernel for images like the first."""
        try:
            dtype = self.source.open(0, self.decoder).decode(8)[0].dtype
        except UnreadableImage:
            dtype = np.dtype(np.uint8)
        [row] = draws.plain_rows(np.array([[1, 1]]))
        out = np.empty((1, 1, 1), np.uint8 if dtype == np.uint8 else np.float32)
        with progress.activity("Compiling the augmentation kernels, which are then cached"):
            kernels.render(np.zeros((1, 1, 1), dtype), 1, row, self.crop_only, out, 1.0)

    def fetch(self, job: Job) -> None:
        if self.fetches:
            source = self.source
            prefetch.side_by_side(source, lambda index: source.fetch(index, False), job.indexes)

    def render(self, job: Job) -> RawBatch:
        origins = self.partners.origins(job, len(self.view_set.shapes))
        parts = [self._render_from(origin, job) for origin in origins]
        batch = parts[0] if len(parts) == 1 else _interleaved(parts, origins)
        if isinstance(self.view_set, Augmented):
            self.view_set.rand_augment(job, [view.numpy() for view in batch.views])
        return self.with_targets(batch)

    def with_targets(self, batch: RawBatch) -> RawBatch:
        if not isinstance(self.view_set, Augmented) or batch.shown is None:
            return batch
        made = self.view_set.targets(batch.shown, batch.rows.numpy())
        return batch._replace(extras={name: torch.from_numpy(v) for name, v in made.items()})

    def _render_from(self, origin: Origin, job: Job) -> RawBatch:
        batch = _Rendering(self, job, origin)
        positions = range(len(job.indexes))
        # Without workers, the network's threads are idle now, and decoding and the kernels release
        # the GIL.
        is_large = bool(positions) and np.median(batch.sizes.prod(axis=1)) > _THREADED_ABOVE
        threads = torch.get_num_threads() if is_large else 1
        if threads > 1:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(batch.make_views, positions))
        else:
            for position in positions:
                batch.make_views(position)
        return batch.finished()


def _interleaved(parts: list[RawBatch], origins: list[Origin]) -> RawBatch:
    """One batch with the views of all parts in their order, and the first part's targets."""
    order = np.argsort([number for origin in origins for number in origin.views]).tolist()
    views = [view for part in parts for view in part.views]
    return parts[0]._replace(
        views=[views[place] for place in order],
        rows=torch.cat([part.rows for part in parts])[order],
        skipped={name: reason for part in parts for name, reason in part.skipped.items()},
    )


class _Rendering:
    """The views of a batch that come from one origin, while they are being made."""

    def __init__(self, renderer: Renderer, job: Job, origin: Origin) -> None:
        assert isinstance(renderer.view_set, Augmented | Centred)
        self.origin = origin
        self.source = origin.source
        self.view_set = renderer.view_set
        self.decoder = renderer.decoder
        self.crop_only = renderer.crop_only
        self.channels = renderer.channels
        self.job = job
        self.with_regions = renderer.with_regions and origin.source is renderer.source
        self.shown = origin.indexes.copy()  # with stand-ins for the unreadable images
        self.skipped = skipping.Skipped()
        self.targets = self.source.labels[origin.indexes].astype(np.int64)
        if origin.indexes is job.indexes:
            self.pictures = [self._open(index) for index in origin.indexes.tolist()]
        else:  # other images of their groups, which nothing has fetched
            self.pictures = prefetch.side_by_side(self.source, self._open, origin.indexes)
        sizes = [(p.height, p.width) if p else (1, 1) for p in self.pictures]
        self.sizes = np.array(sizes, np.int64).reshape(-1, 2)
        self.rows = self.view_set.rows(job, self.sizes, origin.views)
        # An image may be decoded smaller, as long as each crop keeps as many pixels as its view.
        shapes = [self.view_set.shapes[number] for number in origin.views]
        reductions = self.rows[:, :, draws.HEIGHT : draws.WIDTH + 1] / np.array(shapes)[:, None]
        self.largest_reductions = reductions.min(axis=(0, 2)).tolist()
        self.views = [_empty_batch((len(sizes), *shape, self.channels)) for shape in shapes]
        self.arrays = [view.numpy() for view in self.views]
        self.float_views: dict[int, list[np.ndarray]] = {}  # of the images with over 8 bits

    def _open(self, index: int) -> Picture | None:
        try:
            return self.source.open(index, self.decoder)
        except UnreadableImage as error:
            self.skipped[error.name] = error.reason
            return None

    def _decode(self, picture: Picture | None, reduction: float) -> tuple[np.ndarray, int] | None:
        try:
            return picture.decode(reduction) if picture else None
        except UnreadableImage as error:
            self.skipped[error.name] = error.reason
            return None

    def _stand_in(self, position: int) -> tuple[np.ndarray, int]:
        """For an unreadable image: another one in training, and a blank one in evaluation."""
        if isinstance(self.view_set, Centred):
            self.targets[position] = NO_LABEL
            return np.zeros((1, 1, self.channels), np.uint8), 1
        index = int(self.origin.indexes[position])
        others = skipping.stand_ins(index, len(self.source), self.view_set.seed, self.job.epoch)
        for other in others:
            if decoded := self._decode(self._open(other), 1):
                self.targets[position] = self.source.labels[other]
                self.shown[position] = other
                return decoded
        raise skipping.too_many(self.skipped, "Hardly any of the images can be read.")

    def make_views(self, position: int) -> None:
        decoded = self._decode(self.pictures[position], self.largest_reductions[position])
        pixels, reduction = decoded or self._stand_in(position)
        if reduction == 1 and pixels.shape[:2] != tuple(self.sizes[position].tolist()):
            # The size was a guess, so the parameters are drawn again for the true one.
            alone = self.job.only(position)
            size = np.array([pixels.shape[:2]])
            self.rows[:, position] = self.view_set.rows(alone, size, self.origin.views)[:, 0]
        outputs = [array[position] for array in self.arrays]
        gain = 255 / full_scale(pixels)
        if pixels.dtype != np.uint8:
            outputs = [np.empty(output.shape, np.float32) for output in outputs]
            self.float_views[position] = outputs
        if pixels.dtype == np.float32:
            draws.lift_bounds(self.rows[:, position])
        for row, output in zip(self.rows[:, position], outputs, strict=True):
            kernels.render(pixels, reduction, row, self.crop_only, output, gain)

    def finished(self) -> RawBatch:
        views = [view.float() for view in self.views] if self.float_views else self.views
        for position, outputs in self.float_views.items():
            for view, output in zip(views, outputs, strict=True):
                view[position] = torch.from_numpy(output)
        self.rows[:, :, draws.IMAGE_NUMBER] = self.origin.image_numbers
        regions = regions_of(self.source, self.shown) if self.with_regions else None
        return RawBatch(
            indexes=torch.from_numpy(self.job.indexes),
            views=views,
            targets=torch.from_numpy(self.targets),
            rows=torch.from_numpy(self.rows),
            skipped=self.skipped,
            regions=None if regions is None else torch.from_numpy(regions),
            shown=self.shown,
        )


def _empty_batch(shape: tuple[int, ...]) -> Tensor:
    """In a worker, it lies in shared memory, which the training process reads without a copy."""
    if get_worker_info() is None or 0 in shape:
        return torch.empty(shape, dtype=torch.uint8)
    storage = torch.UntypedStorage._new_shared(int(np.prod(shape)))
    return torch.empty(0, dtype=torch.uint8).set_(storage).view(shape)
