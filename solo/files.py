"""Paths, JSON files, and writes that leave the old file or the whole new one at any moment."""

import contextlib
import csv
import io
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from solo.errors import ConfigError, DataError, TrainingError

Place = str | os.PathLike[str]
Places = Place | Sequence[Place]


def listed(places: Places) -> list[Place]:
    return [places] if isinstance(places, str | os.PathLike) else list(places)


def may_match(path: str) -> bool:
    """Whether `path` exists, or is a pattern that could match something."""
    return os.path.exists(path) or not set(path).isdisjoint("*?[{")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal to write `path` into a message."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch.save reports a failed write as a RuntimeError raised while handling the OSError.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise TrainingError(
            f"Cannot write {path}: {cause.strerror or cause}. What was saved before is whole. "
            "Free some space or fix the folder's permissions, then run the same command again."
        ) from error


@contextlib.contextmanager
def atomic_write(path: Path, keep_old_as: Path | None = None) -> Iterator[IO[bytes]]:
    """A file that takes the name `path` once it is complete and on disk."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if keep_old_as and path.exists():
                _keep(path, keep_old_as)
            partial.replace(path)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()


def _keep(path: Path, copy: Path) -> None:
    copy.unlink(missing_ok=True)
    try:
        os.link(path, copy)  # a second name, so that `path` exists at every moment
    except OSError:
        path.replace(copy)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def cell(value: Any) -> Any:
        risky = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n"))
        return f"'{value}" if risky else value

    out = io.StringIO()
    csv.writer(out).writerows(map(cell, row) for row in rows)
    write_text(path, out.getvalue())


def writable(path: Place, key: str) -> Path:
    """The path of a file to come, with its folder made and tried before any work is spent."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise ConfigError(f"{key}: {path} is a folder. Name a file.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ConfigError(f"{key}: cannot write in {path.parent}: {error.strerror}.") from error
    return path


def printable(text: str) -> str:
    """A file's name must not be able to steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def read_object(path: Path) -> dict[str, Any]:
    """Anyone's JSON file of keys and values."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise DataError(f"Cannot read {path}: it must hold keys and values.")
    return content


def read_json(path: Path, newest_version: int) -> dict[str, Any]:
    """One of our JSON files, which all carry a `format_version`."""
    content = read_object(path)
    check_version(content, path, newest_version)
    return content


def check_version(content: Any, path: Path, newest_version: int) -> None:
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise DataError(f"{path} was not written by solo: it has no format_version.")
    if version > newest_version:
        raise DataError(
            f"{path} has format version {version}, and this release reads up to "
            f"{newest_version}. Upgrade solo-ssl."
        )
