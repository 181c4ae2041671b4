"""Each class's probability for each pixel, written to a file as the tiles come."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from torch import Tensor

from solo import storage
from solo.inference.tiling import Watcher

_TYPE = np.dtype("<f2")


@contextlib.contextmanager
def probabilities_in(path: Path | None, shape: tuple[int, ...]) -> Iterator[Watcher | None]:
    """What fills the local .npy file `path` with (H, W, classes) values, for an image of `shape`.

    It is not mapped: its pages would count as the process's memory, and a full disk be a crash.
    """
    if path is None:
        yield None
        return
    height, width = shape[:2]
    start = 0

    def watch(top: int, left: int, logits: Tensor) -> None:
        nonlocal start
        classes = len(logits)
        if not start:
            header = {"descr": _TYPE.str, "fortran_order": False, "shape": (height, width, classes)}
            np.lib.format.write_array_header_1_0(file, header)
            start = file.tell()
        rows = logits.softmax(0).half().permute(1, 2, 0).contiguous().cpu().numpy()
        for number, row in enumerate(rows.astype(_TYPE, copy=False), top):
            file.seek(start + (number * width + left) * classes * _TYPE.itemsize)
            file.write(row.data)

    with storage.writing(path), open(path, "wb") as file:
        yield watch
