"""Paths, JSON files, locks and atomic writes."""

import contextlib
import csv
import io
import json
import os
import re
import secrets
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from solo.errors import ConfigError, DataError, TrainingError

if sys.platform != "win32":
    import fcntl

Place = str | os.PathLike[str]
Places = Place | Sequence[Place]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # one slash, since Path turns s3://a into s3:/a
_LONGEST_NAME = 255  # bytes, on all usual file systems
_PARTIAL = re.compile(r"\.(.*)\.[0-9a-f]{12}\.partial", re.DOTALL)
_PARTIAL_STEM = 50  # characters of a file's name that the name of its partial file repeats
ABANDONED_AFTER = 24 * 3600  # seconds

_guards: dict[Path, Callable[[], None]] = {}


def listed(places: Places) -> list[Place]:
    return [places] if isinstance(places, str | os.PathLike) else list(places)


def may_match(path: str) -> bool:
    """Whether `path` exists, or is a pattern that could match something."""
    return os.path.exists(path) or not set(path).isdisjoint("*?[{")


@contextlib.contextmanager
def guarded(folder: Path, check: Callable[[], None]) -> Iterator[None]:
    """In here, `check` may forbid each write to `folder` or below it, by raising."""
    _guards[folder.absolute()] = check
    try:
        yield
    finally:
        del _guards[folder.absolute()]


def _ask_guards(path: Path) -> None:
    for folder, check in list(_guards.items()):
        if path.absolute().is_relative_to(folder):
            check()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal to write `path` into a message."""
    try:
        _ask_guards(path)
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
    """A file that takes the name `path` once it is complete and on disk.

    Each writer has a partial file of its own, so the result of several at once is the whole file
    of the last to finish. What killed writers left behind is removed.
    """
    with writing(path):
        _remove_abandoned(path)
        partial = path.with_name(f".{path.name[:_PARTIAL_STEM]}.{secrets.token_hex(6)}.partial")
        try:
            with open_locked(partial, wait=True) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
                if sys.platform == "win32":  # which cannot rename an open file
                    file.close()
                _ask_guards(path)  # again, since the writing may have taken long
                if keep_old_as and path.exists():
                    _keep(path, keep_old_as)
                partial.replace(path)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()


def lock(file: IO[bytes], wait: bool) -> bool:
    """False if the file system has no locks. Raises BlockingIOError if the lock is taken."""
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def open_locked(path: Path, wait: bool) -> IO[bytes]:
    """Create an empty file, which stays locked until it is closed or its process ends."""
    while True:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(path.open("wb"))
            lock(file, wait)
            if os.fstat(file.fileno()).st_nlink:  # or else it was removed before we had the lock
                stack.pop_all()
                return file


def _remove_abandoned(path: Path) -> None:
    """Remove the partial files of `path` that no writer holds, and any others after a day.

    Others must wait because some cluster file systems show a lock only on the node that holds it.
    """
    with contextlib.suppress(OSError):
        path.with_name(f".{path.name}.partial").unlink()  # left by an earlier version
    for name in os.listdir(path.parent):
        match = _PARTIAL.fullmatch(name)
        if not match:
            continue
        partial = path.with_name(name)
        with contextlib.suppress(OSError), partial.open("r+b") as file:
            unlocked = lock(file, wait=False)
            old = time.time() - partial.stat().st_mtime > ABANDONED_AFTER
            if old or (unlocked and match[1] == path.name[:_PARTIAL_STEM]):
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


def local_path(path: Place, key: str) -> Path:
    """`path` with `~` expanded. It refuses a URL, and a name that no file can have."""
    text = os.fspath(path)
    if _URL.match(text):
        raise ConfigError(
            f"{key}: {text} is a URL, and solo writes only to a file system. Give a local or "
            "mounted path, and upload the result afterwards."
        )
    if "\0" in text:
        raise ConfigError(f"{key}: a path cannot hold a null character.")
    local = Path(os.path.expanduser(text))
    for name in local.parts:
        length = len(os.fsencode(name))
        if length > _LONGEST_NAME:
            raise ConfigError(
                f"{key}: the name {name[:20]}... is too long: {length} bytes, where a file system "
                f"allows {_LONGEST_NAME}. Choose a shorter name."
            )
    return local


def writable(path: Place, key: str) -> Path:
    """The path of a file to come, with its folder made and tried before any work is spent."""
    path = local_path(path, key)
    if os.path.isdir(path):
        raise ConfigError(f"{key}: {path} is a folder. Name a file.")
    make_writable_folder(path.parent, key)
    return path


def make_writable_folder(folder: Path, key: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConfigError(f"{key}: cannot write in {folder}: {error.strerror}.") from error


def printable(text: str) -> str:
    """A file's name must not be able to steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def read_object(path: Path) -> dict[str, Any]:
    """Anyone's JSON file of keys and values."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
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
