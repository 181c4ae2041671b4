"""Plain YAML values to typed dataclasses and back, with errors that name the key.

pydantic does the checking. This file tells it how a config's values differ from its own rules,
and turns its errors into one sentence.
"""

import dataclasses
import functools
import os
import re
import sys
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NotRequired, Optional, Union, get_args, get_origin

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, Tag
from pydantic_core import ErrorDetails
from typing_extensions import TypedDict

from solo import storage
from solo.config.fields import PATH, Number, Options, Range
from solo.config.hints import alternatives, block_in, describe, keys_of, type_at
from solo.config.schema import Config
from solo.errors import ConfigError, did_you_mean

__all__ = ["convert", "describe", "keys_of", "leaves", "plain"]

_ALTERNATIVE = "|"  # how a member of a union shows in the location of an error
_SETTINGS = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True)


class _UrlError(ValueError):
    """A path key holds a URL that cannot be used. The message leaves out what may be secret."""


def convert(value: Any, kind: Any, key: str = "") -> Any:
    """`value` as an instance of the annotation `kind`. `key` is its name in an error."""
    try:
        return _adapter(kind).validate_python(value)
    except pydantic.ValidationError as error:
        # Each member of a union reports an error. The one that got furthest says most.
        details = max(error.errors(), key=lambda e: (len(_location(e)), _is_url(e)))
        raise _explained(details, kind, key) from None


@functools.cache
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(_rules(kind))


def _rules(kind: Any) -> Any:
    """The annotation with which pydantic reads a value for `kind`."""
    origin = get_origin(kind)
    args = get_args(kind)
    if len(alternatives(kind)) > 1:
        return _union_rules(args)
    if origin is Annotated:
        return Annotated[_rules(args[0]), *map(_constraint, args[1:])]
    if origin in (list, tuple) and args:
        return origin[tuple(map(_rules, args))]
    if kind in (Options, dict) or origin is dict:
        return Annotated[dict[Any, Any], BeforeValidator(_empty_block), AfterValidator(Options)]
    if block_in(kind):
        return _block_rules(kind)
    if kind in (int, float):
        return Annotated[kind, BeforeValidator(_number)]
    if kind is Number:
        return Annotated[pydantic.StrictInt | float, BeforeValidator(_number)]
    if kind is bool:
        return Annotated[pydantic.StrictBool, BeforeValidator(_flag)]
    if kind is str:
        return Annotated[pydantic.StrictStr, BeforeValidator(_text)]
    return kind


def _union_rules(members: tuple[Any, ...]) -> Any:
    choices = [_rules(member) for member in members if member is not type(None)]
    rules = choices[0]
    if len(choices) > 1:
        tagged = tuple(Annotated[choice, Tag(_ALTERNATIVE)] for choice in choices)
        rules = Annotated[Union[tagged], Field(union_mode="left_to_right")]  # noqa: UP007
    if type(None) in members:
        rules = Annotated[Optional[rules], BeforeValidator(_null)]  # noqa: UP045
    return rules


def _block_rules(cls: type) -> Any:
    """A block is checked as a dict, so that it needs no base class and hides its private fields."""
    required = {
        field.name
        for field in dataclasses.fields(cls)
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
    }
    keys = {
        name: _rules(kind) if name in required else NotRequired[_rules(kind)]
        for name, kind in keys_of(cls).items()
    }
    block = pydantic.with_config(_SETTINGS)(TypedDict(cls.__name__, keys))  # type: ignore[operator]
    build = AfterValidator(lambda values: cls(**values))
    return Annotated[block, BeforeValidator(_empty_block), build]


def _constraint(note: Any) -> Any:
    """What pydantic is told for a note in `Annotated[type, note]`."""
    if isinstance(note, Range):
        above = note.low if note.open_low else None
        return Field(ge=note.low, gt=above, le=note.high)
    return AfterValidator(_path) if note == PATH else note


def _number(value: Any) -> Any:
    """Text counts, since a number from the environment arrives as text. `true` and NaN do not."""
    if isinstance(value, str):
        value = float(value)
    if isinstance(value, bool):
        raise ValueError(value)
    if isinstance(value, int | float) and not abs(value) <= sys.float_info.max:
        raise ValueError("not finite")
    return value


def _flag(value: Any) -> Any:
    return value.lower() == "true" if value in ("true", "false", "True", "False") else value


def _text(value: Any) -> Any:
    return str(value) if type(value) is int else plain(value)


def _null(value: Any) -> Any:
    return None if value == "None" else value  # solo-learn's spelling


def _empty_block(value: Any) -> Any:
    return {} if value is None else value


def _path(text: str) -> str:
    if not text or "\0" in text:
        raise ValueError("not a path")
    path = os.path.expandvars(os.path.expanduser(text))
    if "://" in path and not storage.is_url(path):
        raise _UrlError("A URL must start with its scheme, as s3://bucket/folder does.")
    try:
        return storage.spelled(path)
    except ConfigError as error:
        raise _UrlError(error) from None


def _location(error: ErrorDetails) -> list[str | int]:
    return [part for part in error["loc"] if part != _ALTERNATIVE]


def _is_url(error: ErrorDetails) -> bool:
    return isinstance(error.get("ctx", {}).get("error"), _UrlError)


def _explained(error: ErrorDetails, root: Any, root_key: str) -> ConfigError:
    location = _location(error)
    key = ".".join(map(str, [root_key, *location] if root_key else location))
    if error["type"] in ("extra_forbidden", "invalid_key"):
        name = str(location[-1])
        block = block_in(type_at(root, location[:-1]))
        advice = _advice(name, block, key.removesuffix(name), in_config=_in_config(root, root_key))
        return ConfigError(f"Unknown key {key}.{advice}", key)

    kind = type_at(root, location)
    value = error["input"]
    if _is_url(error):
        return ConfigError(f"{key}: {error['ctx']['error']}", key)
    if error["type"] == "missing":
        return ConfigError(f"{key} has no default: give {describe(kind)}.", key)
    if error["type"] == "value_error" and block_in(kind):  # from the dataclass's `__post_init__`
        return ConfigError(f"{key}: {error['ctx']['error']}", key)
    shown = "null" if value is None else repr(value)[:80]
    return ConfigError(f"{key} must be {describe(kind)}, not {shown}.{_hint(value, kind)}", key)


def _in_config(root: Any, root_key: str) -> bool:
    return root is Config or root_key.partition(".")[0] in keys_of(Config)


def _hint(value: Any, kind: Any) -> str:
    if not isinstance(value, str):
        return ""
    if re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", value):
        return " Write numbers with a decimal point, and no comma."
    literals = [member for member in alternatives(kind) if get_origin(member) is Literal]
    return did_you_mean(value, [str(word) for member in literals for word in get_args(member)])


def _advice(name: str, block: Any, prefix: str, in_config: bool) -> str:
    """What to say after "Unknown key"."""
    keys = keys_of(block)
    if name[:1].isdecimal():  # as in {lr: 0,1}
        return " If a number has a comma in it, write it with a decimal point."
    near = did_you_mean(name, keys, prefix)
    elsewhere = [path for path in _paths(Config) if in_config and path.split(".")[-1] == name]
    if near and elsewhere:
        return f"{near.removesuffix('?')}, or {elsewhere[0]}?"
    if elsewhere:
        return f" Did you mean {elsewhere[0]}?"
    if near:
        return near
    if block is Config:
        return " docs/reference/keys.md lists all keys."
    if not keys:
        return f" {prefix[:-1]} takes no keys here."
    return f" The keys here are {', '.join(keys)}."


def _paths(cls: type, prefix: str = "") -> Iterator[str]:
    for name, kind in keys_of(cls).items():
        yield prefix + name
        block = block_in(kind)
        if block:
            yield from _paths(block, f"{prefix}{name}.")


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


def is_under(key: str, *parents: str) -> bool:
    """Whether the dotted `key` is one of `parents`, or lies below one."""
    return any(f"{key}.".startswith(f"{parent}.") for parent in parents)
