"""The one writer of every command's output.

A command writes a draft under a hidden name, and the writer moves it into place once it is whole.
A hidden record, beside a file or inside a folder, holds the digest of each file that was put there.
Only those files are ever replaced or removed, and only while they have that digest.
"""

import contextlib
import functools
import glob
import hashlib
import os
import re
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from solo import files
from solo.errors import ConfigError, DataError, TrainingError
from solo.files import Place

FORMAT_VERSION = 1
_RECORD = ".solo-record"
_LOCK = ".solo-lock"
_DRAFT = ".solo-draft-"
# Seconds. Some file systems show no lock, and a command may work for days before it writes.
_ABANDONED_AFTER = 7 * 24 * 3600
_LONGEST_STEM = 200  # bytes of a file's name that its hidden companions can repeat

Digests = dict[str, list[str]]  # by name; an old and a new one while a file is being replaced
Recogniser = Callable[[Path], bool]


@contextlib.contextmanager
def file(
    out: Place,
    by: str,
    *,
    inputs: Iterable[Place] = (),
    key: str = "--out",
    unrecorded: Recogniser | None = None,
) -> Iterator["Output"]:
    """Check the file `out` before any work, and give it the content of `.draft` after the block.

    Other files that the block puts beside the draft are published with it. If the block fails,
    what was there before stays as it was.

    Args:
        out: where the file goes. Its folder is made. A symbolic link is followed.
        by: the command, as in "solo embed". It replaces no output of another.
        inputs: what the command reads, as paths or patterns. None of it is replaced.
        key: the option that names `out` in messages.
        unrecorded: whether a file that has no record is the command's all the same. This is for
            formats that carry solo's mark and are not edited by hand. An error in it means no.

    Raises:
        ConfigError: the output cannot be written, or would replace something that is not ours.
    """
    path = files.writable(out, key)
    real = Path(os.path.realpath(path)) if path.is_symlink() else path
    if real.suffix != path.suffix:  # which says what to write
        raise ConfigError(f"{key}: {path} is a link to {real}, whose name ends otherwise.")
    if any(_same_file(path, given) for given in _expanded(inputs)):
        raise ConfigError(
            f"{key} would replace {path}, which this command reads. Name another file."
        )
    output = Output(path, real.parent, real.name, by, key, unrecorded)
    output.check([real.name])
    with output.drafting():
        yield output
        with _only_writer(output.hidden(_LOCK), wait=True):
            output.publish(output.drafted(), whole=True)


@contextlib.contextmanager
def folder(
    out: Place,
    by: str,
    *,
    inputs: Iterable[Place] = (),
    key: str = "--out",
    adding: Iterable[str] | None = None,
    unrecorded: Recogniser | None = None,
) -> Iterator["Output"]:
    """Check the folder `out` before any work, and give it the files in `.draft` after the block.

    The folder must be empty or the command's own, and must not hold an input. The new files take
    the place of all that the command wrote there before. Whatever else it holds stays.

    Args:
        adding: keep the earlier files, apart from those that are written again. These are the
            names to come, as far as they are known, so that a refusal comes before the work.
        out, by, inputs, key, unrecorded: as for `file`.
    """
    with held_folder(out, inputs=inputs, key=key) as path:
        output = Output(path, path, None, by, key, unrecorded)
        output.check(adding)
        with output.drafting():
            yield output
            output.publish(output.drafted(), whole=adding is None)


@contextlib.contextmanager
def held_folder(out: Place, *, inputs: Iterable[Place] = (), key: str = "--out") -> Iterator[Path]:
    """Make a folder that holds none of `inputs`, and refuse other writers until the block ends.

    If the block fails, a new folder that is still empty is removed.
    """
    path = files.local_path(out, key)
    if os.path.lexists(path) and not os.path.isdir(path):
        raise ConfigError(f"{key}: {path} exists and is not a folder. Choose another {key}.")
    for given in _expanded(inputs) if os.path.exists(path) else ():
        real = Path(os.path.realpath(given))
        if any(_same_file(path, place) for place in (real, *real.parents)):
            raise ConfigError(
                f"{key}: {path} is or holds {given}, which this command reads. "
                f"Choose another {key}."
            )
    created = [place for place in (path, *path.parents) if not os.path.exists(place)]
    with contextlib.ExitStack() as stack:
        stack.push(lambda failure, *_: _remove_if_empty(created if failure else ()))
        files.make_writable_folder(path, key)
        try:
            stack.enter_context(_only_writer(path / _LOCK, wait=False))
        except BlockingIOError:
            raise ConfigError(
                f"{key}: another command is writing {path}. Wait for it to end, or choose "
                f"another {key}."
            ) from None
        yield path


class Output:
    """A file or a folder that is being written.

    Attributes:
        path: where it will be, for messages and results.
        draft: where to write it, by any means. For a folder, this exists and is empty.
    """

    def __init__(
        self,
        path: Path,
        home: Path,
        name: str | None,
        by: str,
        key: str,
        unrecorded: Recogniser | None,
    ) -> None:
        self.path = path
        self._home = home  # the folder that gets the files
        self._name = name  # None if the output is all of that folder
        self._by = by
        self._key = key
        self._unrecorded = unrecorded
        self._threads = threading.Lock()
        self._scratch = self.hidden(f"{_DRAFT}{secrets.token_hex(6)}")
        self._drafts = self._scratch / "files"
        self.draft = self._drafts / (name or "")

    def hidden(self, suffix: str) -> Path:
        """The path of one of the writer's own files for this output."""
        name = os.fsencode(self._name or "")
        if len(name) > _LONGEST_STEM:
            name = hashlib.sha256(name).hexdigest().encode()
        return self._home / (f".{os.fsdecode(name)}{suffix}" if name else suffix)

    def check(self, names: Iterable[str] | None = None) -> None:
        """Raise unless these files may be replaced; by default, all of the earlier output."""
        recorded = self._recorded()
        for name in recorded if names is None else names:
            self._replaceable_digest(name, recorded)

    @contextlib.contextmanager
    def drafting(self) -> Iterator[None]:
        """Keep the draft's folder for the time of the block, and word a failure to write in it."""
        try:
            with files.writing(self.path):
                self._remove_leftovers()
                self._drafts.mkdir(parents=True)
                lock = files.open_locked(self._scratch / _LOCK, wait=True)
            with lock:
                yield
        except TrainingError as error:
            error.args = (str(error).replace(str(self._drafts), str(self._home)),)
            raise
        except (OSError, RuntimeError) as error:
            if not str(getattr(error, "filename", None) or self._drafts).startswith(
                str(self._scratch)
            ):
                raise
            with files.writing(self.path):
                raise
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def drafted(self) -> list[str]:
        """The names of the files in the draft."""
        return _files_below(self._drafts)

    def publish(self, names: Iterable[str], whole: bool = False) -> None:
        """Move these files of the draft into place now. Threads may do so side by side.

        With `whole`, the rest of the earlier output is removed.
        """
        with files.writing(self.path):
            new = {name: [_digest(_synced(self._drafts / name))] for name in names}
            with self._threads:
                self._replace(new, whole)

    def _replace(self, new: Digests, whole: bool) -> None:
        """A stop at any point leaves only recorded files, and never old ones among new ones."""
        if not new:
            return
        recorded = self._recorded()
        affected = {*new, *recorded} if whole else {*new}
        found = {name: self._replaceable_digest(name, recorded) for name in sorted(affected)}
        old = {name: [digest] for name, digest in found.items() if digest}
        kept = {name: digests for name, digests in recorded.items() if name not in affected}
        self._record(kept | {name: old.get(name, []) + new.get(name, []) for name in found})
        if len(affected) > 1:
            for name in reversed(_descriptions_last(old)):
                (self._home / name).unlink()
                _remove_if_empty(self._home / above for above in Path(name).parents[:-1])
        for name in _descriptions_last(new):
            (self._home / name).parent.mkdir(parents=True, exist_ok=True)
            (self._drafts / name).replace(self._home / name)
        if old or len(affected) > len(new):
            self._record(kept | new)

    def _replaceable_digest(self, name: str, recorded: Digests) -> str | None:
        """The digest of the file that has this name now, or None if there is none."""
        path = self._home / name
        if not os.path.lexists(path):
            return None
        if path.is_file() and os.access(path, os.R_OK):
            is_empty = not path.stat().st_size
            if is_empty or name in recorded:
                digest = _digest(path)
                if is_empty or digest in recorded[name]:
                    return digest
        why = f"has changed since `{self._by}` wrote it"
        if name not in recorded:
            why = f"is not on record as an output of `{self._by}`"
        raise ConfigError(
            f"{self._key} would replace {path}, which {why}. Move or remove that file, or choose "
            f"another {self._key}."
        )

    def _recorded(self) -> Digests:
        """What this command wrote here. Raises for a folder that holds only others' files."""
        record = self.hidden(_RECORD)
        content = {}
        with contextlib.suppress(DataError):
            content = files.read_object(record)
        if content:
            files.check_version(content, record, FORMAT_VERSION)
        if content.get("by") == self._by and isinstance(content.get("files"), dict):
            return {
                name: digests
                for name, digests in content["files"].items()
                if _stays_inside(name) and isinstance(digests, list)
            }
        if not content and self._recognised:
            return self._recognised
        if self._name is None and any(self._home.glob("[!.]*")):
            raise ConfigError(
                f"{self._key}: {self.path} is not empty, and is not on record as an output of "
                f"`{self._by}`. Choose another {self._key}."
            )
        return {}

    @functools.cached_property
    def _recognised(self) -> Digests:
        """What was there at first without a record, if the command knows it as its own."""
        is_there = self.path.is_file() if self._name else self.path.is_dir()
        with contextlib.suppress(Exception):  # a reader may raise anything at another format
            if is_there and self._unrecorded and self._unrecorded(self.path):
                if self._name:
                    return {self._name: [_digest(self.path)]}
                visible = (name for name in _files_below(self._home) if name[0] != ".")
                return {name: [_digest(self._home / name)] for name in visible}
        return {}

    def _record(self, digests: Digests) -> None:
        about = "Digests of what solo wrote. Without this file, solo will not replace it."
        content = {"format_version": FORMAT_VERSION, "about": about, "by": self._by}
        files.write_json(self.hidden(_RECORD), content | {"files": digests})

    def _remove_leftovers(self) -> None:
        """Remove this output's drafts that no writer holds, and the records of files long gone."""
        ours = self.hidden(_DRAFT).name
        for name in os.listdir(self._home):
            with contextlib.suppress(OSError):
                if name.startswith(".") and _DRAFT in name:
                    draft = self._home / name
                    if (_is_free(draft / _LOCK) and name.startswith(ours)) or _is_old(draft):
                        shutil.rmtree(draft)
                elif match := re.fullmatch(rf"\.(.+){re.escape(_RECORD)}", name):
                    record = self._home / name
                    if _is_old(record) and not _any_exists(self._home, record, match[1]):
                        record.unlink()


def _any_exists(home: Path, record: Path, name: str) -> bool:
    """Whether the file `name`, or another in its `record`, is still there."""
    try:
        names = [name, *files.read_object(record)["files"]]
        return any(os.path.lexists(home / each) for each in names)
    except (DataError, KeyError, TypeError):
        return True


def _is_old(path: Path) -> bool:
    """Whether nothing in it has been written to for a week."""
    inside = path.rglob("*") if path.is_dir() else ()
    newest = max(each.lstat().st_mtime for each in (path, *inside))
    return time.time() - newest > _ABANDONED_AFTER


def _is_free(lock: Path) -> bool:
    """False on a file system without locks, and raises BlockingIOError if the lock is taken."""
    with contextlib.suppress(FileNotFoundError), lock.open("r+b") as opened:
        return files.lock(opened, wait=False)
    return False


@contextlib.contextmanager
def _only_writer(path: Path, wait: bool) -> Iterator[None]:
    try:
        lock = files.open_locked(path, wait)
    except BlockingIOError:
        raise
    except OSError:
        with files.writing(path.parent):
            raise
    with lock:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                path.unlink()


def _digest(path: Path) -> str:
    with path.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _synced(path: Path) -> Path:
    with path.open("ab") as opened:
        os.fsync(opened.fileno())
    return path


def _descriptions_last(names: Iterable[str]) -> list[str]:
    """Readers take a JSON file as the sign that the files beside it are whole."""
    return sorted(names, key=lambda name: (name.endswith(".json"), name))


def _files_below(top: Path) -> list[str]:
    return [path.relative_to(top).as_posix() for path in top.rglob("*") if path.is_file()]


def _stays_inside(name: str) -> bool:
    """A record may come from anywhere, and must not lead to another folder's files."""
    path = Path(name)
    return bool(path.parts) and "\0" not in name and not path.anchor and ".." not in path.parts


def _expanded(inputs: Iterable[Place]) -> Iterator[str]:
    """What exists of `inputs`. A range such as `{000..009}` stands for any number."""
    for given in inputs:
        path = os.path.expanduser(given)
        if os.path.exists(path):
            yield path
        elif "\0" not in path:
            yield from glob.iglob(re.sub(r"\{\d+\.\.\d+\}", "[0-9]*", path), recursive=True)


def _same_file(path: Path, other: Place) -> bool:
    try:
        return os.path.samefile(path, other)
    except (OSError, ValueError):
        return False


def _remove_if_empty(folders: Iterable[Path]) -> None:
    for path in folders:
        with contextlib.suppress(OSError):
            path.rmdir()
