"""What each method declares (its options, defaults and needs), and how a name finds its class."""

import importlib
import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from solo.config.tasks import PRETRAIN, task_for, task_name
from solo.errors import ConfigError, did_you_mean


@dataclass(frozen=True)
class Needs:
    """What a method asks of its config. Validation and the registry-wide tests read this."""

    teacher: bool = False  # it has an EMA teacher, and so the `momentum` block
    keeps_teacher: bool = False  # its paper evaluates and releases the teacher, not the student
    frozen_teacher: bool = False  # it distills from the MODEL that its option `teacher` names
    labels: bool = False
    views: int = 1  # the fewest global views
    max_views: int | None = None
    small_views: bool = True  # whether it uses the local views, which follow the global ones
    vit: bool = False  # the backbone must be a vision transformer
    # The loss looks across the batch, so gradient accumulation changes it.
    compares_samples: bool = False
    rate: float = 1.0  # multiplies the learning rate that `optimizer.lr: auto` picks for Adam
    # `momentum.base_tau: auto` makes the EMA teacher average over the run's steps divided by this.
    teacher_turnovers: float = 20
    masks: bool = False  # it reads the images' segmentation masks, where they have any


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
    """The class of the method that the key `method` names."""
    if task_name(name) != PRETRAIN:
        return task_for(name).module(name)
    _import_shipped_methods()
    if isinstance(name, str) and name in METHODS:
        return METHODS[name]
    names = method_names()
    raise ConfigError(
        f"method must be one of {', '.join(names)}, not {repr(name)[:80]}."
        f"{did_you_mean(str(name), names)} For a method of your own, list its file under imports.",
        "method",
    )


def method_names() -> list[str]:
    _import_shipped_methods()
    return sorted(METHODS)


def _import_shipped_methods() -> None:
    """Importing the methods registers them. It imports torch, so it waits until it is needed."""
    importlib.import_module("solo.methods")


def run_imports(entries: list[str]) -> list[str]:
    """Import a config's `imports`, once each. Returns them with files as absolute paths."""
    return [_import(entry) for entry in entries]


def _import(entry: str) -> str:
    if "://" in entry:
        raise ConfigError("imports has a URL. Download the file, and give its path.", "imports")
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
        module = importlib.util.module_from_spec(spec)
        sys.modules[name] = module
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return str(path)


def _file_of(module: str) -> Path | None:
    spec = importlib.util.find_spec(module)
    return Path(spec.origin).resolve() if spec and spec.origin else None
