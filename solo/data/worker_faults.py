"""What goes wrong with loader workers, in words that say what to change."""

import contextlib
import re
import shutil
from collections.abc import Iterator

from solo.errors import ConfigError, TrainingError

SHARED_MEMORY = "/dev/shm"

# torch raises plain RuntimeErrors, so only their text tells them apart.
_LOST = re.compile(r"DataLoader worker \(pid|Pin memory thread exited")
_NO_SHARED_MEMORY = re.compile(
    r"Bus error|unable to (allocate shared memory|(write to|resize) file </torch_)", re.IGNORECASE
)
_SHARED_MEMORY_REMEDIES = (
    f"Enlarge {SHARED_MEMORY} (Docker: --shm-size or --ipc=host; Kubernetes: an emptyDir with "
    "medium: Memory), or lower data.num_workers (--workers in other commands). With 0 workers, no "
    "shared memory is needed."
)


def check_shared_memory(needed: int, workers: int, local_ranks: int) -> None:
    """Refuse to start a rank's workers if their batches, of `needed` bytes, cannot fit."""
    try:
        space = shutil.disk_usage(SHARED_MEMORY)
    except OSError:  # macOS and Windows have no such folder, and no such limit
        return
    # The other ranks may have taken their part already. A size of 0 means that there is no limit.
    if space.total and (space.free < needed or space.total < needed * local_ranks):
        raise ConfigError(
            f"{workers * local_ranks} loader workers need {needed * local_ranks / 1e6:,.0f} MB of "
            f"shared memory for their batches, but {SHARED_MEMORY} has {space.free / 1e6:,.0f} MB "
            f"free. {_SHARED_MEMORY_REMEDIES}"
        )


def _messages(error: BaseException | None) -> str:
    """Of an error and its causes, since torch.compile wraps what is raised while it works."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return "\n".join(str(link) for link in chain if isinstance(link, RuntimeError))


def is_worker_fault(error: BaseException) -> bool:
    text = _messages(error)
    return bool(_LOST.search(text) or _NO_SHARED_MEMORY.search(text))


@contextlib.contextmanager
def explaining_worker_faults() -> Iterator[None]:
    """Turn the loss of a loader worker into a short TrainingError.

    torch reports it from a signal handler, so it can be raised at any line of the main thread.
    Wrap all the code that runs while workers are alive.
    """
    try:
        yield
    except Exception as error:
        if not is_worker_fault(error):
            raise
        raise TrainingError(_explanation(_messages(error))) from None


def _explanation(text: str) -> str:
    if _NO_SHARED_MEMORY.search(text):
        return f"A loader worker ran out of shared memory. {_SHARED_MEMORY_REMEDIES}"
    killed = re.search(r"killed by signal: ([\w ]+)", text)
    if killed and killed[1] != "Killed":
        return (
            f"A loader worker crashed ({killed[1]}). A damaged image can cause that, and "
            "`solo check` decodes every image. data.num_workers=0 (--workers 0 in other commands) "
            "loads without workers."
        )
    return (
        "A loader worker was killed, most often because the machine ran out of memory. Lower "
        "data.num_workers (--workers in other commands) or data.max_pixels, or ask for more "
        "memory. The same command continues a run from its last checkpoint."
    )
