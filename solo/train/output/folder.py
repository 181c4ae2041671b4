"""Finding an experiment's folder, and holding it against other runs."""

import contextlib
import glob
import itertools
import re
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import filelock

from solo import files
from solo.checkpoints import read_checkpoint
from solo.config import Config
from solo.config.experiment import differences, digest, experiment, stored_experiment
from solo.errors import ConfigError, DataError, SoloError
from solo.runs import FORMAT_VERSION

MANIFEST = "run.json"
_OURS = ("config.yaml", "metrics.csv", "summary.json", "last.ckpt", "previous.ckpt", "backbone")


@dataclass
class Manifest:
    """Which experiment a folder holds. Each checkpoint carries a copy."""

    experiment: dict[str, Any]
    inputs: dict[str, str]
    machine_chosen: list[str]
    run_id: str
    format_version: int = FORMAT_VERSION

    @classmethod
    def of(cls, cfg: Config, inputs: dict[str, str], machine_chosen: list[str]) -> "Manifest":
        return cls(stored_experiment(cfg), inputs, machine_chosen, uuid.uuid4().hex[:12])

    def adopted(self, other: "Manifest") -> list[str]:
        """Keys that both runs left to the machine. The first machine's choice stands."""
        return [key for key in self.machine_chosen if key in other.machine_chosen]

    def differences(self, cfg: Config, other: "Manifest") -> dict[str, tuple[Any, Any]]:
        found = differences(self.experiment, cfg)
        return {key: values for key, values in found.items() if key not in self.adopted(other)}


def read_manifest(folder: Path) -> Manifest | None:
    if (folder / MANIFEST).exists():
        values = files.read_json(folder / MANIFEST, FORMAT_VERSION)
    elif (folder / "last.ckpt").exists():  # someone copied only that
        values = read_checkpoint(folder / "last.ckpt").get("run", {})
    else:
        return None
    try:
        return Manifest(**values)
    except TypeError:
        raise DataError(f"{folder} is not a run folder of solo. Choose another run_dir.") from None


@contextlib.contextmanager
def claim(cfg: Config, wanted: Manifest) -> Iterator[tuple[Path, Manifest]]:
    """The folder for this run and its manifest. No other run can claim it until this one ends."""
    try:
        folder = _choose(cfg, wanted).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        lock = filelock.FileLock(folder / ".lock", timeout=2)
        lock.acquire()
    except filelock.Timeout:
        raise SoloError(
            f"{folder} is in use by another run that is still going. Wait for it to end, or set "
            "another run_dir."
        ) from None
    except OSError as error:
        raise _unwritable(cfg, error) from error
    try:
        saved = read_manifest(folder)
        if saved:
            remedy = (
                "Set another run_dir, or auto_resume.enabled=false to start a new run beside it."
            )
            check_same(folder, saved, cfg, wanted, remedy)
        elif taken := [name for name in _OURS if (folder / name).exists()]:
            raise ConfigError(
                f"{folder} is not a run folder, and a run would overwrite its {taken[0]}. "
                "Choose another run_dir."
            )
        try:
            files.write_json(folder / MANIFEST, asdict(saved or wanted))
        except SoloError as error:
            raise _unwritable(cfg, error.__cause__) from error
        yield folder, saved or wanted
    finally:
        lock.release()


def _unwritable(cfg: Config, error: Any) -> ConfigError:
    key, where = ("run_dir", cfg.run_dir) if cfg.run_dir else ("checkpoint.dir", cfg.checkpoint.dir)
    return ConfigError(f"{key}: cannot write in {where}: {error.strerror}. Choose another folder.")


def _choose(cfg: Config, wanted: Manifest) -> Path:
    resume = cfg.auto_resume.enabled
    if cfg.run_dir:
        first = Path(cfg.run_dir).absolute()
        if resume or not any((first / name).exists() for name in (MANIFEST, *_OURS)):
            return first
    else:
        name = re.sub(r"[^\w.-]+", "-", str(cfg.name)).strip("-.")[:60] or cfg.method
        first = Path(cfg.checkpoint.dir, f"{name}-{digest(experiment(cfg))[:8]}")
        if resume:
            # By what they hold, not by name: a release that adds a key changes the digest.
            others = first.parent.glob(f"{glob.escape(name)}-*/{MANIFEST}")
            same = [p.parent for p in others if _holds(p.parent, cfg, wanted)]
            return max(same, key=lambda p: (len(p.name), p.name), default=first)
    for number in itertools.count(1):
        folder = first if number == 1 else first.with_name(f"{first.name}-{number}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir(parents=True)
            return folder
    raise AssertionError


def _holds(folder: Path, cfg: Config, wanted: Manifest) -> bool:
    with contextlib.suppress(DataError):
        saved = read_manifest(folder)
        return saved is not None and not saved.differences(cfg, wanted)
    return False


def check_same(folder: Path, saved: Manifest, cfg: Config, wanted: Manifest, remedy: str) -> None:
    if differing := saved.differences(cfg, wanted):
        keys = "".join(
            f"\n  {k}: {old!r} there, {new!r} now" for k, (old, new) in differing.items()
        )
        raise ConfigError(f"{folder} holds a different experiment:{keys}\n{remedy}")
    for key, fingerprint in saved.inputs.items():
        if wanted.inputs.get(key) != fingerprint:
            raise ConfigError(
                f"{folder} holds a different experiment: what {key} points to has changed since "
                f"that run began. {remedy}"
            )
