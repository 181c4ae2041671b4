"""What this machine has, and settings of the process that make better use of it."""

import contextlib
import ctypes
import gc
import os
import platform
from collections.abc import Iterator


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def has_bf16(device: str) -> bool:
    """Whether the hardware computes in bfloat16. Emulated, it is several times slower."""
    import torch

    if device.startswith("cuda"):
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported() or has_amx()


def has_amx() -> bool:
    import torch

    return torch.cpu._is_amx_tile_supported()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector, which would search the libraries' new objects many times."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def keep_freed_memory() -> None:
    """Make glibc reuse large blocks. It would hand each back to the system and have it zeroed
    again page by page, which takes a good part of a training step on a CPU."""
    tuned = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"} & os.environ.keys()
    if platform.libc_ver()[0] == "glibc" and not tuned:
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(trim_threshold, (1 << 31) - 1)
