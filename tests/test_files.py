"""Atomic writes, and the guard on outputs."""

import errno
import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest

from solo import files
from solo.errors import ConfigError

OURS = {"kind": "a note", "is_kind": lambda path: path.read_text().startswith("note")}
MARKED = {"kind": "a box", "is_kind": lambda folder: (folder / "mark").exists()}
KILLED = """
import os, pathlib
from solo import files
with files.atomic_write(pathlib.Path("out")) as file:
    file.write(b"half")
    file.flush()
    os._exit(9)
"""


def test_two_writers_at_once_each_give_a_whole_file():
    with files.atomic_write(Path("out")) as first:
        first.write(b"first, ")
        first.flush()
        files.write_text(Path("out"), "the second, which is longer")
        assert Path("out").read_text() == "the second, which is longer"
        first.write(b"whole")
    assert Path("out").read_text() == "first, whole" and os.listdir() == ["out"]


def test_leftovers_of_killed_writers_do_not_pile_up():
    environment = os.environ | {"PYTHONPATH": str(Path(files.__file__).parents[1])}
    Path(".out.partial").write_text("of an earlier version")
    for _ in range(2):
        assert subprocess.run([sys.executable, "-c", KILLED], env=environment).returncode == 9
        assert len(os.listdir()) == 1
    files.write_text(Path("out"), "whole")
    assert os.listdir() == ["out"]


def test_without_locks_only_old_leftovers_go(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    old, recent = Path(f".out.{'a' * 12}.partial"), Path(f".out.{'b' * 12}.partial")
    old.touch()
    recent.touch()
    os.utime(old, (0, 0))
    files.write_text(Path("out"), "whole")
    assert sorted(os.listdir()) == [recent.name, "out"]


def test_the_longest_name_can_be_written():
    path = files.output_file("é" * 127, "--out", **OURS)
    files.write_text(path, "note")
    assert path.read_text() == "note"


@pytest.mark.parametrize(
    ("out", "said"),
    [
        ("x" * 300, "too long"),
        ("x" * 300 + "/f", "too long"),
        ("s3://bucket/f", "URL"),
        (Path("gs://bucket/f"), "URL"),
    ],
)
def test_impossible_names(out, said):
    with pytest.raises(ConfigError, match=said):
        files.output_file(out, "--out", **OURS)
    with pytest.raises(ConfigError, match=said), files.output_folder(out, "--out", **MARKED):
        pass
    assert not os.listdir()


def test_only_an_earlier_output_that_is_no_input_is_replaced():
    Path("note").write_text("note")
    Path("binary").write_bytes(b"\xff")
    Path("empty").touch()
    os.symlink("note", "soft")
    os.link("note", "hard")
    os.mkfifo("pipe")
    for name in ("note", "empty", "new"):
        assert files.output_file(name, "--out", inputs=["binary", "gone"], **OURS) == Path(name)
    for name in ("binary", "pipe"):
        with pytest.raises(ConfigError, match="not a note"):
            files.output_file(name, "--out", **OURS)
    for name in ("note", "soft", "hard"):
        with pytest.raises(ConfigError, match="this command reads"):
            files.output_file(name, "--out", inputs=["soft"], **OURS)


def test_a_folder_has_one_writer_and_holds_no_input():
    def refused(said, **options):
        with pytest.raises(ConfigError, match=said):
            files.output_folder("a/box", "--out", **MARKED, **options).__enter__()

    with pytest.raises(ZeroDivisionError), files.output_folder("a/box", "--out", **MARKED):
        refused("another command is writing")
        raise ZeroDivisionError
    assert not os.listdir()
    with files.output_folder("a/box", "--out", **MARKED) as folder:
        (folder / "other").touch()
    refused("not a box")
    Path("a/box/mark").touch()
    os.symlink("a/box/other", "link")
    refused("this command reads", inputs=["link"])
    with files.output_folder("a/box", "--out", inputs=["a"], **MARKED):
        pass
    assert sorted(os.listdir("a/box")) == ["mark", "other"]
