"""What loader workers do: read a batch, decode each image once, and make its 8-bit views."""

import multiprocessing
import os
import threading
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from solo import rng, signals
from solo.config.fields import known
from solo.config.schema import View
from solo.data import draws, kernels
from solo.data.order import Job
from solo.data.randaugment import rand_augment
from solo.data.sources import Source
from solo.errors import SoloError


@dataclass(frozen=True)
class Augmented:
    """Training's views."""

    views: list[View]
    seed: int

    @property
    def sizes(self) -> list[int]:
        return [known(view.crop_size) for view in self.each]

    @property
    def each(self) -> list[View]:
        return [view for view in self.views for _ in range(view.num_crops)]

    def rows(self, job: Job, sizes: np.ndarray) -> np.ndarray:
        """(V, B, columns) for images of the (B, 2) `sizes`."""
        keys = draws.sample_keys(self.seed, job.epoch, job.indexes)
        return np.stack([draws.draw(view, i, keys, sizes) for i, view in enumerate(self.each)])

    def rand_augment(self, job: Job, rendered: list[np.ndarray]) -> None:
        for number, (view, pixels) in enumerate(zip(self.each, rendered, strict=True)):
            if view.rand_augment:
                keys = draws.sample_keys(self.seed, job.epoch, job.indexes)
                rand_augment(pixels, view.rand_augment, rng.split(rng.key("rand", number), keys))


@dataclass(frozen=True)
class Centred:
    """Evaluation's one view: the central square, with `share` of the shorter side."""

    size: int
    share: float

    @property
    def sizes(self) -> list[int]:
        return [self.size]

    def rows(self, job: Job, sizes: np.ndarray) -> np.ndarray:
        return draws.plain_rows(sizes, self.share)[None]


class RawBatch(NamedTuple):
    indexes: Tensor
    views: list[Tensor]  # V × (B, S, S, C)
    targets: Tensor
    rows: Tensor  # (V, B, columns)


class Renderer(Dataset[RawBatch | SoloError]):
    """Job -> RawBatch. With `crop_only`, colour and blur are left to the device."""

    def __init__(self, source: Source, recipe: Augmented | Centred, crop_only: bool) -> None:
        self.source, self.recipe, self.crop_only = source, recipe, crop_only

    def __getitem__(self, job: Job) -> RawBatch | SoloError:
        try:
            return self.render(job)
        except SoloError as error:
            return error  # raised in a worker, its message would be buried in a traceback

    def render(self, job: Job) -> RawBatch:
        pictures = [self.source.open(index) for index in job.indexes.tolist()]
        sizes = np.array([picture[:2] for picture in pictures], np.int64).reshape(-1, 2)
        rows = self.recipe.rows(job, sizes)
        # Decode small only where every crop keeps at least as many pixels as its view has.
        sides = rows[:, :, draws.HEIGHT : draws.WIDTH + 1].min(axis=2)
        spare = (sides / np.array(self.recipe.sizes)[:, None]).min(axis=0).tolist()
        views = [_shippable((len(pictures), size, size, 3)) for size in self.recipe.sizes]
        outputs = list(zip(rows, [view.numpy() for view in views], strict=True))

        def make_views(i: int) -> None:
            pixels, reduction = pictures[i].decode(spare[i])
            for view_rows, out in outputs:
                kernels.render(pixels, reduction, view_rows[i], self.crop_only, out[i])

        # Without workers, the network's threads are idle now, and decoding and the kernels release
        # the interpreter. Small images are done before another thread could take them.
        threads = torch.get_num_threads() if sizes.prod(axis=1).sum() > 128**2 * len(sizes) else 1
        if threads > 1:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(make_views, range(len(pictures))))
        else:
            for i in range(len(pictures)):
                make_views(i)
        if isinstance(self.recipe, Augmented):
            self.recipe.rand_augment(job, [out for _, out in outputs])
        targets = torch.from_numpy(self.source.labels[job.indexes]).long()
        return RawBatch(torch.from_numpy(job.indexes), views, targets, torch.from_numpy(rows))


def _shippable(shape: tuple[int, ...]) -> Tensor:
    """In a worker, memory that the training process can read without a copy."""
    if get_worker_info() is None or 0 in shape:
        return torch.empty(shape, dtype=torch.uint8)
    storage = torch.UntypedStorage._new_shared(int(np.prod(shape)))
    return torch.empty(0, dtype=torch.uint8).set_(storage).view(shape)


def _as_it_is(batch: Any) -> Any:
    return batch


def _start_worker(_: int) -> None:
    def leave_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()


def raw_batches(
    renderer: Renderer, jobs: Iterable[Job], workers: int, start_method: str, pin: bool
) -> Generator[RawBatch, None, None]:
    """The jobs' batches in order. The workers stop when the generator ends or is closed."""
    if not workers:
        yield from map(renderer.render, jobs)
        return
    renderer.render(Job(0, np.zeros(1, np.int64)))  # compile the kernels once, not in each worker
    loader: DataLoader[Any] = DataLoader(
        renderer,
        batch_size=None,
        sampler=jobs,
        num_workers=workers,
        collate_fn=_as_it_is,
        pin_memory=pin,
        worker_init_fn=_start_worker,
        multiprocessing_context=None if start_method == "auto" else start_method,
        generator=torch.Generator(),  # or it would draw from the global one
    )
    with signals.children_shielded():
        batches: Any = iter(loader)
    try:
        for batch in batches:
            if isinstance(batch, SoloError):
                raise batch
            yield batch
    finally:
        batches._shutdown_workers()
        for worker in batches._workers:
            worker.kill()  # a busy one is deaf to the SIGTERM that torch sends
