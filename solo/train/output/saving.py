"""A run's two checkpoints: the newest, and the one before in case the newest is damaged."""

import shutil
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import CheckpointIO

from solo import files
from solo.checkpoints import DamagedCheckpoint, read_checkpoint
from solo.errors import DataError, SoloError, TrainingError, log

LAST, PREVIOUS = "last.ckpt", "previous.ckpt"


class SafeCheckpointIO(CheckpointIO):
    """Lightning's own is not atomic everywhere, and ignores a folder that it cannot write."""

    def __init__(self) -> None:
        self.failure: SoloError | None = None

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        try:
            _check_finite(checkpoint)
            with files.atomic_write(Path(path), Path(path).with_name(PREVIOUS)) as file:
                torch.save(checkpoint, file)
        except SoloError as error:
            self.failure = error  # the other ranks wait at a barrier; `check` tells them all

    def check(self) -> None:
        if self.failure:
            raise self.failure

    def load_checkpoint(self, path: str | Path, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))

    def remove_checkpoint(self, path: str | Path) -> None:
        Path(path).unlink(missing_ok=True)


def _check_finite(checkpoint: dict[str, Any]) -> None:
    for name, tensor in checkpoint["state_dict"].items():
        if isinstance(tensor, torch.Tensor) and not tensor.isfinite().all():
            raise TrainingError(
                f"{name} is not finite after step {checkpoint['global_step']}, so it was not saved "
                "and the last checkpoint stands. Try a lower optimizer.lr."
            )


def keep_copy(folder: Path, step: int) -> None:
    with (
        (folder / LAST).open("rb") as last,
        files.atomic_write(folder / f"step-{step}.ckpt") as copy,
    ):
        shutil.copyfileobj(last, copy)


def newest_whole(folder: Path) -> dict[str, Any] | None:
    """The checkpoint to continue from, which is `last.ckpt` afterwards; None for a fresh run."""
    last, previous = folder / LAST, folder / PREVIOUS
    try:
        if last.exists() or not previous.exists():
            return read_checkpoint(last) if last.exists() else None
        problem = f"{last} is missing."
    except DamagedCheckpoint as error:
        problem = str(error)
    try:
        checkpoint = read_checkpoint(previous)
    except DamagedCheckpoint:
        raise DataError(
            f"{problem} There is no whole {PREVIOUS} to fall back on. Restore a copy, or remove "
            "the checkpoints to start this run again."
        ) from None
    log.warning("%s Continuing from %s, at step %d.", problem, PREVIOUS, checkpoint["global_step"])
    with files.writing(last):
        if last.exists():
            last.replace(folder / f"{LAST}.damaged")  # or the next save would keep it as previous
        previous.replace(last)
    return checkpoint
