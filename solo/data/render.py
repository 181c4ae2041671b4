"""Reading a batch, decoding each image once and making its views."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from solo.batch import NO_LABEL
from solo.data import skipping
from solo.data.augment import draws, kernels
from solo.data.augment.views import Augmented, Centred
from solo.data.decode.decoder import Decoder, Picture, UnreadableImage
from solo.data.order import Job
from solo.data.sources.base import Source
from solo.data.statistics import full_scale
from solo.errors import SoloError


class RawBatch(NamedTuple):
    indexes: Tensor
    views: list[Tensor]  # V × (B, S, S, C) from 0 to 255: uint8, or float32 for deeper images
    targets: Tensor
    rows: Tensor  # (V, B, columns)
    skipped: skipping.Skipped


@dataclass(eq=False)
class Renderer(Dataset[RawBatch | SoloError]):
    """Job -> RawBatch. With `crop_only`, colour and blur are left to the device."""

    source: Source
    viewer: Augmented | Centred
    decoder: Decoder
    crop_only: bool

    def __getitem__(self, job: Job) -> RawBatch | SoloError:
        try:
            return self.render(job)
        except SoloError as error:
            return error  # raised in a worker, its message would be buried in a traceback

    def render(self, job: Job) -> RawBatch:
        batch = _Rendering(self, job)
        # Without workers, the network's threads are idle now, and decoding and the kernels release
        # the interpreter. Small images are done before another thread could take them.
        large = np.median(batch.sizes.prod(axis=1)) > 128**2 if len(job.indexes) else False
        threads = torch.get_num_threads() if large else 1
        if threads > 1:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(batch.make_views, range(len(job.indexes))))
        else:
            for i in range(len(job.indexes)):
                batch.make_views(i)
        return batch.finished()


class _Rendering:
    """One batch in the making."""

    def __init__(self, renderer: Renderer, job: Job) -> None:
        self.source, self.viewer, self.decoder = renderer.source, renderer.viewer, renderer.decoder
        self.job, self.crop_only, self.skipped = job, renderer.crop_only, skipping.Skipped()
        self.targets = self.source.labels[job.indexes].astype(np.int64)
        self.pictures = [self._open(index) for index in job.indexes.tolist()]
        self.sizes = np.array([p[:2] if p else (1, 1) for p in self.pictures], np.int64).reshape(
            -1, 2
        )
        self.rows = self.viewer.rows(job, self.sizes)
        # Decode small only where every crop keeps at least as many pixels as its view has.
        sides = self.rows[:, :, draws.HEIGHT : draws.WIDTH + 1].min(axis=2)
        self.spare = (sides / np.array(self.viewer.sizes)[:, None]).min(axis=0).tolist()
        self.channels = self.decoder.channels or 3
        self.views = [_shippable((len(self.sizes), s, s, self.channels)) for s in self.viewer.sizes]
        self.arrays = [view.numpy() for view in self.views]
        self.deep: dict[int, list[np.ndarray]] = {}

    def _open(self, index: int) -> Picture | None:
        try:
            return self.source.open(index, self.decoder)
        except UnreadableImage as error:
            self.skipped[error.name] = error.reason
            return None

    def _decode(self, picture: Picture | None, most: float) -> tuple[np.ndarray, int] | None:
        try:
            return picture.decode(most) if picture else None
        except UnreadableImage as error:
            self.skipped[error.name] = error.reason
            return None

    def _stand_in(self, i: int) -> tuple[np.ndarray, int]:
        """Training takes another image under this one's index. Evaluation counts nothing twice."""
        if isinstance(self.viewer, Centred):
            self.targets[i] = NO_LABEL
            return np.zeros((1, 1, self.channels), np.uint8), 1
        job, size = self.job, len(self.source)
        for other in skipping.stand_ins(int(job.indexes[i]), size, self.viewer.seed, job.epoch):
            if decoded := self._decode(self._open(other), 1):
                self.targets[i] = self.source.labels[other]
                return decoded
        raise skipping.too_many(self.skipped, "Hardly any of the images can be read.")

    def make_views(self, i: int) -> None:
        picture = self.pictures[i]
        pixels, reduction = self._decode(picture, self.spare[i]) or self._stand_in(i)
        if reduction == 1 and pixels.shape[:2] != (picture[:2] if picture else (1, 1)):
            alone = Job(self.job.epoch, self.job.indexes[i : i + 1])
            self.rows[:, i] = self.viewer.rows(alone, np.array([pixels.shape[:2]]))[:, 0]
        outs, gain = [array[i] for array in self.arrays], 1.0
        if pixels.dtype != np.uint8:
            outs = self.deep[i] = [np.empty(out.shape, np.float32) for out in outs]
            gain = 255 / full_scale(pixels)
            if pixels.dtype == np.float32:
                draws.lift_bounds(self.rows[:, i])
        for view, out in enumerate(outs):
            kernels.render(pixels, reduction, self.rows[view, i], self.crop_only, out, gain)

    def finished(self) -> RawBatch:
        views = [view.float() for view in self.views] if self.deep else self.views
        for i, outs in self.deep.items():
            for view, out in zip(views, outs, strict=True):
                view[i] = torch.from_numpy(out)
        if isinstance(self.viewer, Augmented):
            self.viewer.rand_augment(self.job, [view.numpy() for view in views])
        indexes, targets, rows = map(torch.from_numpy, (self.job.indexes, self.targets, self.rows))
        return RawBatch(indexes, views, targets, rows, self.skipped)


def _shippable(shape: tuple[int, ...]) -> Tensor:
    """In a worker, memory that the training process can read without a copy."""
    if get_worker_info() is None or 0 in shape:
        return torch.empty(shape, dtype=torch.uint8)
    storage = torch.UntypedStorage._new_shared(int(np.prod(shape)))
    return torch.empty(0, dtype=torch.uint8).set_(storage).view(shape)
