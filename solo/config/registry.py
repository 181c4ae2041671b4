"""What each method declares: its options, its defaults and its needs.

Checking a config must not wait seconds for torch. So the declarations of the methods that ship
with solo are read from their source: only `Config`, `defaults` and `needs` are evaluated.
"""

import ast
import functools
import importlib
import importlib.util
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from solo.config import fields
from solo.config.schema import LINEAR
from solo.errors import ConfigError, nearest

_SHIPPED = Path(__file__).parents[1] / "methods"


@dataclass(frozen=True)
class Needs:
    """What a method asks of its config. Validation and the registry-wide tests read this."""

    teacher: bool = False  # an EMA teacher, and so the `momentum` block
    keeps_teacher: bool = False  # its paper evaluates and releases the teacher, not the student
    frozen_teacher: bool = False  # a MODEL, named by the option `teacher`
    labels: bool = False
    views: int = 1  # the fewest global views
    max_views: int | None = None
    small_views: bool = True  # whether views after the global ones are used
    vit: bool = False
    compares_samples: bool = False  # the loss looks across the batch, so accumulation changes it
    rate: float = 1.0  # multiplies the rate that `optimizer.lr: auto` picks for Adam
    teacher_turnovers: float = 20  # in a short run, for `momentum.base_tau: auto`


@dataclass
class NoOptions:
    pass


class Declaration:
    """The class attributes by which a method describes itself."""

    Config: Any = NoOptions  # a dataclass: the keys of `method_kwargs`
    defaults: dict[str, Any] = {}  # config keys whose default differs for this method
    needs = Needs()


METHODS: dict[str, Any] = {}  # filled by solo.methods.register


def declaration(name: Any) -> type[Declaration]:
    if isinstance(name, str):
        if name in METHODS:
            return METHODS[name]
        if name == LINEAR or name in _shipped_names():
            return _read_declaration(name)
    names = method_names()
    raise ConfigError(
        f"method must be one of {', '.join(names)}, not {name!r}. Did you mean "
        f"{nearest(str(name), names)}? For a method of your own, list its file under imports."
    )


def method_names() -> list[str]:
    return sorted({*_shipped_names(), *METHODS})


@functools.cache
def _shipped_names() -> list[str]:
    files = _SHIPPED.glob("*.py")
    return [f.stem for f in files if f'\n@register("{f.stem}")\n' in f.read_text("utf-8")]


@functools.cache
def _read_declaration(name: str) -> type[Declaration]:
    path = _SHIPPED / f"{name}.py"
    method = [n for n in ast.parse(path.read_bytes()).body if isinstance(n, ast.ClassDef)][-1]
    body: list[ast.stmt] = [
        node for node in method.body if isinstance(node, ast.ClassDef | ast.Assign)
    ]
    scope = {**vars(fields), "__name__": __name__, "Needs": Needs, "field": field}
    scope |= {"Annotated": Annotated, "Literal": Literal, "dataclass": dataclass}
    attributes: dict[str, Any] = {}
    exec(compile(ast.Module(body, []), path, "exec"), scope, attributes)
    return type(method.name, (Declaration,), attributes)


def run_imports(entries: list[str]) -> list[str]:
    """Import a config's `imports`, once each. Returns them with files as absolute paths."""
    return [_import(entry) for entry in entries]


def _import(entry: str) -> str:
    if not entry.endswith(".py"):
        if not all(part.isidentifier() for part in entry.split(".")):
            raise ConfigError(f"imports: {entry!r} is neither a .py file nor a module's name.")
        if "" not in sys.path:
            sys.path.append("")  # the `solo` command should find what `python -m solo` finds
        try:
            importlib.import_module(entry)
        except ModuleNotFoundError as error:
            raise ConfigError(f"imports: cannot import {entry}: {error}.") from error
        return entry
    path = Path(entry).expanduser().resolve()
    if not path.is_file():
        raise ConfigError(f"imports: there is no file {path}.")
    # Imported under its own name and from its own folder, so that other processes can unpickle
    # what it defines, and it can import its neighbours.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    name = path.stem
    importlib.invalidate_caches()
    if not name.isidentifier() or _file_of(name) != path:
        name = f"solo_import_{path.as_posix().encode().hex()}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return str(path)


def _file_of(module: str) -> Path | None:
    spec = importlib.util.find_spec(module)
    return Path(spec.origin).resolve() if spec and spec.origin else None
