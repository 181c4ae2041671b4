"""What the user stated, as opposed to what solo's defaults and shipped recipes filled in.

A stopped run belongs to the command that started it, even after those defaults have changed.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from solo.config import files, merge
from solo.config.convert import leaves, plain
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
    layers: list[Tree], origins: list[tuple[Path, str]], overrides: Iterable[Override], cfg: Config
) -> Command:
    """The command behind `cfg`. `origins` has the file of each of `layers`, if they have files."""
    keys: dict[str, Any] = {}
    recipes: list[str] = []
    for position, layer in enumerate(layers):
        path = origins[position][0] if origins else None
        if path and _is_shipped(path):
            continue
        keys |= _flat(layer)
        body = files.read(path) if path else None
        if isinstance(body, dict):
            recipes += [str(entry) for entry in body.get("defaults") or []]
    if origins and all(_is_shipped(path) for path, _ in origins):
        source = origins[-1][0].resolve().relative_to(files.RECIPES.resolve())
        recipes = [source.with_suffix("").as_posix()]
    for override in overrides:
        keys |= {override.key: REMOVED} if override.remove else _flat_override(override)
    return Command(recipes, keys, dict(leaves(plain(cfg))))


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


def _is_shipped(path: Path) -> bool:
    return path.resolve().is_relative_to(files.RECIPES.resolve())


def _flat_override(override: Override) -> dict[str, Any]:
    if "." in override.key:
        return _storable(dict(leaves(override.value, f"{override.key}.")))
    return _flat({override.key: override.value})


def _flat(layer: Tree) -> dict[str, Any]:
    flat = dict(leaves(merge.merge({}, layer)))  # in our own spelling of each key
    views = layer.get("augmentations")
    if isinstance(views, str):  # what a preset holds is a default
        flat = {key: value for key, value in flat.items() if not key.startswith("augmentations.")}
        flat["augmentations"] = views
    elif isinstance(views, list):
        flat["augmentations"] = len(views)
    return _storable(flat)


def _storable(values: dict[str, Any]) -> dict[str, Any]:
    simple = bool | int | float | str | None
    return {key: v if isinstance(v, simple) else str(v) for key, v in values.items()}
