"""How much main memory this machine has, and how much this process uses."""

import contextlib
import os
import resource
from pathlib import Path
from typing import NamedTuple

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


class Resident(NamedTuple):
    """A process's resident memory, in bytes."""

    private: int
    libraries: int  # mapped files, which all processes share


def in_units(size: float) -> str:
    """A number of bytes in decimal units, as in "1.25 GB"."""
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def total_ram() -> int:
    """The machine's memory, or the limit of a container or a SLURM job if that is lower."""
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_cgroup_limits()])


def usable_ram() -> int:
    """What this process and its children can have, beside the other programs that are running."""
    available = kernel_figures(Path("/proc/meminfo")).get("MemAvailable")
    if available is None:
        return total_ram()
    return min(total_ram(), available + sum(resident()))


def resident() -> Resident:
    status = kernel_figures(Path("/proc/self/status"))
    if "RssAnon" in status:
        return Resident(status["RssAnon"], status["RssFile"])
    return Resident(status.get("VmRSS") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, 0)


def kernel_figures(path: Path) -> dict[str, int]:
    """The sizes in one of Linux's files of "Name: 12 kB" lines, in bytes. Elsewhere, none."""
    try:
        rows = [line.split() for line in path.read_text().splitlines()]
    except OSError:
        return {}
    return {row[0].rstrip(":"): 1024 * int(row[1]) for row in rows if row[2:] == ["kB"]}


def _cgroup_limits() -> list[int]:
    """The limits of this process's control group and of those above it."""
    limits = []
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers:  # cgroup v2
            root = _CGROUP_ROOT
            name = "memory.max"
        elif "memory" in controllers.split(","):
            root = _CGROUP_ROOT / "memory"
            name = "memory.limit_in_bytes"
        else:
            continue
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                limits.append(int((root / level / name).read_text()))
    return limits
