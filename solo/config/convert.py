"""Plain YAML values to typed dataclasses and back, with errors that name the key."""

import contextlib
import dataclasses
import functools
import math
import operator
import os
import re
import types
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from solo.config.fields import Auto, Options, Range
from solo.errors import ConfigError, nearest

_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


class _Mismatch(Exception):
    """The value is not of this type, though it may be of another in the union."""


@functools.cache
def keys_of(cls: type) -> dict[str, Any]:
    """A dataclass's public fields and their types."""
    hints = get_type_hints(cls, include_extras=True)
    names = [f.name for f in dataclasses.fields(cls) if not f.name.startswith("_")]
    return {name: _as_asked(hints[name]) for name in names}


def _as_asked(kind: Any) -> Any:
    """`kind` with `Auto` in place of the schema's type variable."""
    origin, args = get_origin(kind), get_args(kind)
    if isinstance(kind, TypeVar):
        return Auto
    if dataclasses.is_dataclass(origin):
        return origin
    if origin in (Union, types.UnionType):
        return functools.reduce(operator.or_, map(_as_asked, args))
    if origin is list:
        return types.GenericAlias(list, _as_asked(args[0]))
    return kind


def convert(value: Any, kind: Any, key: str = "") -> Any:
    """`value` as an instance of the annotation `kind`."""
    try:
        return _convert(value, kind, key)
    except _Mismatch:
        words = [a for k in _members(kind) if get_origin(k) is Literal for a in get_args(k)]
        hint = ""
        if isinstance(value, str) and len(words) > 1:
            hint = f" Did you mean {nearest(value, words)}?"
        if isinstance(value, str) and re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", value):
            hint = " Write numbers with a decimal point, and no comma."
        raise ConfigError(
            f"{key} must be {describe(kind)}, not {_show(value)}.{hint}", key
        ) from None


def _show(value: Any) -> str:
    return "null" if value is None else repr(value)[:80]


def _members(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, types.UnionType) else (kind,)


def describe(kind: Any) -> str:
    """An annotation in words."""
    origin, args = get_origin(kind), get_args(kind)
    if len(_members(kind)) > 1:
        return ", or ".join(map(describe, args))
    if origin is Annotated:
        return f"{describe(args[0])} ({args[1]})" if isinstance(args[1], Range) else "a path"
    if origin is Literal:
        return str(args[0]) if len(args) == 1 else f"one of {', '.join(map(str, args))}"
    if origin in (list, tuple):
        return "a list"
    return "null" if kind is type(None) else _NAMES.get(kind, "a block of keys")


def _convert(value: Any, kind: Any, key: str) -> Any:
    origin, args = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if len(_members(kind)) > 1:
        if type(None) in args and value in (None, "None"):
            return None
        for member in args:
            with contextlib.suppress(_Mismatch):
                return _convert(value, member, key)
    elif origin is Annotated:
        value = _convert(value, args[0], key)
        if args[1] == "path" and value:
            return os.path.expandvars(os.path.expanduser(value))
        if isinstance(args[1], Range) and value in args[1]:
            return value
    elif origin is Literal:
        if value in args:
            return value
    elif origin in (list, tuple):
        if isinstance(value, list | tuple):
            kinds = args if origin is tuple and ... not in args else args[:1] * len(value)
            if len(kinds) == len(value):
                return origin(convert(v, kinds[i], f"{key}.{i}") for i, v in enumerate(value))
    elif kind in (Options, dict) or origin is dict:
        if isinstance(value, dict | None):
            return Options(value or {})
    elif isinstance(kind, type) and dataclasses.is_dataclass(kind):
        if isinstance(value, dict | None):
            return _build(value or {}, kind, key)
    else:
        return _scalar(value, kind)
    raise _Mismatch


def _scalar(value: Any, kind: type) -> Any:
    if kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, bool):
        if kind is bool:
            return value
    elif kind is str and isinstance(value, str | int):
        return str(value)
    elif kind is bool and value in ("true", "false", "True", "False"):
        return value.lower() == "true"
    elif kind in (int, float):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            # Text too: a number from the environment arrives as text.
            number = value if isinstance(value, int) else float(value)
            if math.isfinite(number) and (kind is float or number == int(number)):
                return kind(number)
    raise _Mismatch


def _build(values: dict[Any, Any], cls: type, key: str) -> Any:
    prefix, kinds = f"{key}." if key else "", keys_of(cls)
    for name in values:
        if name not in kinds:
            raise ConfigError(
                f"Unknown key {prefix}{name}. {_advice(str(name), cls, prefix)}", f"{prefix}{name}"
            )
    for f in dataclasses.fields(cls):
        if f.name not in values and f.default is f.default_factory is dataclasses.MISSING:
            raise ConfigError(f"{prefix}{f.name} has no default: give {describe(kinds[f.name])}.")
    return cls(**{name: convert(v, kinds[name], prefix + name) for name, v in values.items()})


def _advice(name: str, cls: type, prefix: str) -> str:
    from solo.config.schema import Config

    if name[:1].isdecimal():  # as in {lr: 0,1}
        return "If a number has a comma in it, write it with a decimal point."
    if not keys_of(cls):
        return f"{prefix[:-1]} takes no keys here."
    here = prefix + nearest(name, keys_of(cls))
    elsewhere = [path for path in _paths(Config) if path.rpartition(".")[2] == name]
    if elsewhere and prefix:
        return f"Did you mean {here}, or {elsewhere[0]}?"
    return f"Did you mean {elsewhere[0] if elsewhere else here}?"


def _paths(cls: type, prefix: str = "") -> Iterator[str]:
    for name, kind in keys_of(cls).items():
        yield prefix + name
        for member in _members(kind):
            if isinstance(member, type) and dataclasses.is_dataclass(member):
                yield from _paths(member, f"{prefix}{name}.")


def plain(value: Any) -> Any:
    """Dataclasses as dicts and lists, fit for YAML and for `weights_only` checkpoints."""
    if dataclasses.is_dataclass(value):
        names = [f.name for f in dataclasses.fields(value) if not f.name.startswith("_")]
        return {name: plain(getattr(value, name)) for name in names}
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """(dotted key, value) for all that is neither a block nor a list."""
    if isinstance(tree, dict | list):
        for name, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(item, f"{prefix}{name}.")
    else:
        yield prefix[:-1], tree
