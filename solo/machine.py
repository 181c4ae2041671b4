"""What this machine has, and settings of the process that make better use of it."""

import contextlib
import ctypes
import gc
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

from solo import slurm
from solo.errors import ConfigError, log

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_M_TRIM_THRESHOLD = -1  # from malloc.h
_M_MMAP_THRESHOLD = -3


def usable_cores() -> int:
    """The cores that this process may run on, or fewer under a container's CPU quota."""
    cores = _allowed_cores()
    return min(cores, _cpu_quota() or cores)


def cores_for_rank(local_ranks: int) -> int:
    """One rank's share of the cores, when a run has `local_ranks` processes on this node."""
    cores = _allowed_cores()
    if task := slurm.current_task():
        # Each task has cores of its own, so only the ranks within one task share them.
        ranks_in_task = math.ceil(local_ranks / task.local_tasks)
        share = min(cores, task.cores or cores) // ranks_in_task
    elif "TORCHELASTIC_RUN_ID" in os.environ:
        # With --numa-binding, torchrun confines each rank to a part of its own cores.
        share = min(cores, _allowed_cores(os.getppid()) // local_ranks)
    else:
        share = cores // local_ranks
    if quota := _cpu_quota():
        share = min(share, quota // local_ranks)
    return max(1, share)


def limit_threads(local_ranks: int) -> None:
    """Keep torch's threads to this rank's cores, unless the user has set their number."""
    import torch

    share = cores_for_rank(local_ranks)
    if "OMP_NUM_THREADS" not in os.environ and share < torch.get_num_threads():
        torch.set_num_threads(share)


def _allowed_cores(pid: int = 0) -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(pid))
    return os.cpu_count() or 1


def _cpu_quota() -> int | None:
    """The tightest quota of this process's control group and of those above it, in cores."""
    quotas = []
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers:  # cgroup v2
            root = _CGROUP_ROOT
            names = ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root = _CGROUP_ROOT / "cpu"
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may see its own group as the root, though the line gives the host's path.
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            with contextlib.suppress(OSError):
                text = " ".join((root / level / name).read_text() for name in names)
                quota, period = text.split()
                if quota not in ("max", "-1"):
                    quotas.append(math.ceil(int(quota) / int(period)))
    return min(quotas, default=None)


def usable_gpus(required_by: str = "") -> int:
    """The number of GPUs that torch can compute on.

    Args:
        required_by: the setting that asks for a GPU, if one does. GPUs that cannot be used are
            then an error, and otherwise a warning.
    """
    import torch

    cause = hide_unusable_gpus()
    if cause is None:
        return torch.cuda.device_count()
    problem = (
        f"torch {torch.__version__} cannot use this machine's GPUs: {cause}. Update the driver, "
        "or install the build of torch for the CUDA version that nvidia-smi shows."
    )
    if required_by:
        raise ConfigError(f"{required_by}, but {problem}")
    log.warning("Running on the CPU, since %s", problem)
    return 0


def hide_unusable_gpus() -> str | None:
    """If CUDA does not start, hide the GPUs from this process and its children, and say why.

    torch counts GPUs through the driver's management library, which also answers when the driver
    is too old for torch's kernels. Lightning would then try them, even in a run on the CPU.
    """
    import torch

    try:
        if torch.cuda.device_count():
            torch.cuda.init()
    except RuntimeError as error:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
    return None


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
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 30)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)
