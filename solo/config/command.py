"""What the user stated, as opposed to what solo's defaults and shipped recipes filled in.

A stopped run belongs to the command that started it, even after those defaults have changed.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from solo.config import files, merge
from solo.config.convert import is_under, leaves, plain
from solo.config.files import Tree
from solo.config.overrides import Override
from solo.config.schema import Config

REMOVED = "~"  # the value of a key that an override returned to its default


@dataclass(frozen=True)
class Command:
    recipes: list[str]  # the shipped recipe, or else the `defaults` of the user's files
    keys: dict[str, Any]  # dotted keys from the user's files and overrides, as they were written
    loaded: dict[str, Any] = field(default_factory=dict)  # every key's value after loading


def record(
    source: Any,
    layers: list[Tree],
    origins: list[tuple[Path, str]],
    overrides: Iterable[Override],
    cfg: Config,
) -> Command:
    """The command behind `cfg`. If `source` is a file, `origins` has the file of each layer."""
    if isinstance(source, Config):  # its layer holds defaults too, and perhaps secrets
        stated = command_of(source)
    elif origins:
        stated = _stated_in_files(files.find(source), layers, [path for path, _ in origins])
    else:
        stated = Command([], _flat(layers[0]) if layers else {})
    keys = dict(stated.keys)
    for override in overrides:
        keys |= {override.key: REMOVED} if override.remove else _flat_override(override)
    return Command(stated.recipes, keys, dict(leaves(plain(cfg))))


def _stated_in_files(source: Path, layers: list[Tree], paths: list[Path]) -> Command:
    if _is_shipped(source):
        name = source.resolve().relative_to(files.RECIPES.resolve()).with_suffix("")
        return Command([name.as_posix()], {})
    recipes: list[str] = []
    keys: dict[str, Any] = {}
    for layer, path in zip(layers, paths, strict=True):
        if not _is_shipped(path):
            keys |= _flat(layer)
            body = files.read(path) if path.is_file() else None  # a pipe can be read only once
            if isinstance(body, dict):
                recipes += [str(entry) for entry in body.get("defaults") or []]
    return Command(recipes, keys)


def command_of(cfg: Config) -> Command:
    """The command behind `cfg`, with the keys that a program has assigned since it was loaded.

    Of a Config that was built by hand, every key counts as stated.
    """
    command = cfg._command or Command([], {})
    assigned = {
        key: value
        for key, value in leaves(plain(cfg))
        if key not in command.loaded or command.loaded[key] != value
    }
    return Command(command.recipes, command.keys | _storable(assigned))


def is_stated(cfg: Config, key: str) -> bool:
    """Whether the user gave this dotted key a value, or a block that holds it."""
    keys = command_of(cfg).keys
    return any(is_under(key, name) for name, value in keys.items() if value != REMOVED)


def _is_shipped(path: Path) -> bool:
    return path.resolve().is_relative_to(files.RECIPES.resolve())


def _flat_override(override: Override) -> dict[str, Any]:
    if "." in override.key:
        return _storable(dict(leaves(override.value, f"{override.key}.")))
    return _flat({override.key: override.value})


def _flat(layer: Tree) -> dict[str, Any]:
    others = {key: value for key, value in layer.items() if key != "augmentations"}
    flat = dict(leaves(merge.merge({}, others)))  # in our own spelling of each key
    views = layer.get("augmentations")
    if isinstance(views, list):
        flat |= dict(leaves(views, "augmentations."))
        flat["augmentations"] = len(views)
    elif views is not None:  # the name of a preset, whose content is a default
        flat["augmentations"] = views
    return _storable(flat)


def _storable(values: dict[str, Any]) -> dict[str, Any]:
    simple = bool | int | float | str | None
    return {key: v if isinstance(v, simple) else str(v) for key, v in values.items()}
