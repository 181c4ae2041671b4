"""Read-only configs. Training reads one, so a key holds the same value on every line of code."""

import copy
import dataclasses
from typing import TYPE_CHECKING, Any, NoReturn, Self

from solo.config.fields import Options


def _refuse(name: str) -> NoReturn:
    raise dataclasses.FrozenInstanceError(
        f"Cannot change {name}: this config is resolved and read-only. Set the key before the run "
        "starts, or change a copy.deepcopy of the config."
    )


class Block:
    """The base of the config's dataclasses. A block is writable unless `read_only` made it."""

    __slots__ = ("_read_only",)

    def __post_init__(self) -> None:
        # `dataclasses.replace` passes in the blocks of the original, which may be read-only.
        for name, value in _values(self).items():
            items = value if isinstance(value, list) else [value]
            if any(_is_read_only(item) for item in items):
                setattr(self, name, copy.deepcopy(value))

    if not TYPE_CHECKING:  # with a `__setattr__`, the type checker would accept any attribute

        def __setattr__(self, name: str, value: Any) -> None:
            if _is_read_only(self):
                _refuse(f"{type(self).__name__}.{name}")
            object.__setattr__(self, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(**copy.deepcopy(_values(self), memo))

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        for name, value in state[1].items():
            object.__setattr__(self, name, value)


class _ReadOnlyOptions(Options):
    def _change(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse(f"the option {args[0]}" if args else "the options")

    __setitem__ = __delitem__ = __ior__ = _change
    clear = pop = popitem = setdefault = update = _change

    def __deepcopy__(self, memo: dict[int, Any]) -> Options:
        return Options(copy.deepcopy(dict(self), memo))

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return type(self), (dict(self),)


def _is_read_only(value: Any) -> bool:
    if isinstance(value, Block):
        return hasattr(value, "_read_only")
    return isinstance(value, _ReadOnlyOptions)


def _values(block: Any) -> dict[str, Any]:
    return {field.name: getattr(block, field.name) for field in dataclasses.fields(block)}


def read_only(value: Any) -> Any:
    """A deep copy of `value` whose blocks and options refuse assignment.

    Lists are copied as ordinary lists, so that they can go into YAML and checkpoints as they are.
    """
    if isinstance(value, Block):
        block = copy.copy(value)
        for name, item in _values(value).items():
            object.__setattr__(block, name, read_only(item))
        object.__setattr__(block, "_read_only", True)
        return block
    if isinstance(value, Options):
        return _ReadOnlyOptions({name: read_only(item) for name, item in value.items()})
    if isinstance(value, list):
        return [read_only(item) for item in value]
    return copy.deepcopy(value)
