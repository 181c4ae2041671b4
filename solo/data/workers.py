"""Loader workers: processes that render batches ahead of training, and never outlive it."""

import multiprocessing
import os
import threading
from collections.abc import Generator, Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from solo import signals
from solo.data.order import Job
from solo.data.render import RawBatch, Renderer
from solo.errors import SoloError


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
