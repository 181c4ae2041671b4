"""Only `solo.storage` touches the file system for a run, a collection or an output."""

import ast
import re
from pathlib import Path

import pytest

import solo

PACKAGE = Path(solo.__file__).parent

# A folder, a file, or file:function, with what it touches instead.
EXCEPTIONS = {
    "reports/paths.py": "it asks whether some text names a local folder, and must reach no bucket",
    "storage/": "the file system",
    "lock.py": "the file system",
    "config/": "config files, and the code that they import",
    "runs/checkpoint_files.py:_note_progress": "a job script's temporary file",
    "cli/": "the terminal, and the installed program",
    "train/launch/": "pipes",
    "machine.py": "/proc and /sys",
    "torchrun.py": "/proc",
    "slurm.py": "the terminal",
    "data/sources/builtin.py:sample": "the package's own images",
    "exports/formats.py:to_detectron2": "a file in a `draft_folder`",
    "inference/embed.py:_write": "a file in a `draft_folder`",
    "inference/pixel_probabilities.py": "a file in a `draft_folder`",
    "exports/image_check.py": "private temporary files",
    "data/preprocess.py": "a user's image, in an export that runs without solo",
    "data/sources/tar_index.py": "a `local_file`, in a process that runs without solo",
}

_OS = "access|f?stat|fsync|link|listdir|lstat|makedirs|mkdir|open|remove|rename|replace|rmdir"
FUNCTIONS = re.compile(
    rf"open|os\.({_OS}|scandir|unlink|walk)|os\.path\.(l?exists|get.*|is(dir|file|link)|realpath"
    r"|samefile)|glob\.i?glob|shutil\.(copy|copy2|copyfile|copytree|move|rmtree)"
)
PATH_METHODS = re.compile(
    r"exists|r?glob|is_(dir|file|symlink)|iterdir|l?stat|(mk|rm)dir|(read|write)_(bytes|text)"
    r"|samefile|touch|unlink"
)
# These take an open file, or else a path that `storage` gave.
READERS = re.compile(
    r"(np|torch)\.load|tarfile\.open|Image\.open|.*\.(ZipFile|File|ParquetFile|load_file|safe_open)"
)


def spelled(node):
    """The dotted name at the start of an expression. `ast.unparse` would take seconds."""
    if isinstance(node, ast.Attribute):
        return f"{spelled(node.value)}.{node.attr}"
    if isinstance(node, ast.Call):
        return f"{spelled(node.func)}()"
    return repr(node.value) if isinstance(node, ast.Constant) else getattr(node, "id", "?")


def touches_files(call):
    name = spelled(call.func)
    owner, _, method = name.rpartition(".")
    first = spelled(call.args[0]) if call.args else ""
    if owner == "storage":
        return False
    if READERS.fullmatch(name):
        return not re.match(r"storage\.|io\.BytesIO|(self\._)?(file|buffer)$", first)
    if owner and method == "open":  # a Source and an archive have that method too
        return bool(FUNCTIONS.fullmatch(name) or re.fullmatch(r"|'[rwax][b+]*'", first))
    if owner and method in ("replace", "rename") and len(call.args) == 1 and not call.keywords:
        return True
    return bool(FUNCTIONS.fullmatch(name) or (owner and PATH_METHODS.fullmatch(method)))


def calls_to_the_file_system():
    """(file:function, line), where function is the definition at the top of the module."""
    for path in PACKAGE.rglob("*.py"):
        for top in ast.parse(path.read_bytes()).body:
            for node in ast.walk(top):
                if isinstance(node, ast.Call) and touches_files(node):
                    where = f"{path.relative_to(PACKAGE).as_posix()}:{getattr(top, 'name', '')}"
                    yield where, node.lineno


def test_only_storage_touches_the_file_system():
    found = list(calls_to_the_file_system())
    assert [call for call in found if not call[0].startswith(tuple(EXCEPTIONS))] == []
    unused = [name for name in EXCEPTIONS if not any(at.startswith(name) for at, _ in found)]
    assert unused == []


@pytest.mark.parametrize(
    ("code", "touches"),
    [
        ("open(path)", True),
        ("os.path.isfile(path)", True),
        ("(folder / 'a').exists()", True),
        ("path.open('rb')", True),
        ("path.replace(other)", True),
        ("np.load(path)", True),
        ("np.load(storage.local_file(path))", False),
        ("storage.open(path)", False),
        ("source.open(index, decoder)", False),
        ("text.replace('a', 'b')", False),
    ],
)
def test_what_counts_as_touching(code, touches):
    assert touches_files(ast.parse(code, mode="eval").body) == touches
