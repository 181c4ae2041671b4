"""Reading the type hints of config dataclasses, and putting them into words."""

import dataclasses
import functools
import operator
import types
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from solo.config.fields import PATH, Auto, Number

_WORDS = {
    int: "a whole number",
    float: "a number",
    Number: "a number",
    bool: "true or false",
    str: "text",
    type(None): "null",
}


@functools.cache
def keys_of(cls: type) -> dict[str, Any]:
    """A dataclass's public fields, and the types that they take in a file."""
    hints = get_type_hints(cls, include_extras=True)
    names = [field.name for field in dataclasses.fields(cls) if not field.name.startswith("_")]
    return {name: _as_asked(hints[name]) for name in names}


def _as_asked(kind: Any) -> Any:
    """`kind` with `Auto` in place of the schema's type variable."""
    origin = get_origin(kind)
    if isinstance(kind, TypeVar):
        return Auto
    if dataclasses.is_dataclass(origin):
        return origin
    if len(alternatives(kind)) > 1:
        return functools.reduce(operator.or_, map(_as_asked, alternatives(kind)))
    if origin is list:
        return types.GenericAlias(list, tuple(map(_as_asked, get_args(kind))))
    return kind


def alternatives(kind: Any) -> tuple[Any, ...]:
    """The members of a union, or any other type alone."""
    return get_args(kind) if get_origin(kind) in (Union, types.UnionType) else (kind,)


def block_in(kind: Any) -> type | None:
    """The dataclass that `kind` is, or that its union holds."""
    for member in alternatives(kind):
        if isinstance(member, type) and dataclasses.is_dataclass(member):
            return member
    return None


def type_at(kind: Any, path: Sequence[str | int]) -> Any:
    """The type of what the names and list positions in `path` lead to, inside a `kind`."""
    if not path:
        return kind
    step = path[0]
    for member in alternatives(kind):
        args = get_args(member)
        if get_origin(member) is Annotated:
            member = args[0]
            args = get_args(member)
        if isinstance(step, str) and block_in(member) and step in keys_of(member):
            return type_at(keys_of(member)[step], path[1:])
        if isinstance(step, int) and get_origin(member) in (list, tuple):
            uniform = get_origin(member) is list or ... in args
            return type_at(args[0 if uniform else step], path[1:])
    return kind


def describe(kind: Any) -> str:
    """An annotation in words."""
    origin = get_origin(kind)
    args = get_args(kind)
    if len(alternatives(kind)) > 1:
        return ", or ".join(map(describe, args))
    if origin is Annotated:
        return "a path" if args[1] == PATH else f"{describe(args[0])} ({args[1]})"
    if origin is Literal:
        return str(args[0]) if len(args) == 1 else f"one of {', '.join(map(str, args))}"
    if origin is tuple and ... not in args:
        return f"a list of {len(args)}"
    if origin in (list, tuple) or kind in (list, tuple):
        return "a list"
    return _WORDS.get(kind, "a block of keys")
