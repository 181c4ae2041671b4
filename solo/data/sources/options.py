"""How to read a collection: which columns of a table, and which split."""

import functools
import os
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, get_args

from solo.config.blocks.data import BoxFormat, Data, DecimalMark, EmptyLabels, LabelType
from solo.errors import ConfigError

__all__ = ["ReadOptions"]

NO_COLUMN = "none"  # as `data.split_column` or `data.group_column`
_CHOICES = {
    "label_type": LabelType,
    "empty_labels": EmptyLabels,
    "decimal_mark": DecimalMark,
    "box_format": BoxFormat,
}


@dataclass(frozen=True)
class ReadOptions:
    """Each field is the key of the same name in the `data` block, and a flag of the commands."""

    root: str | os.PathLike[str] | None = None
    path_column: str | None = None
    label_column: str | list[str] | None = None
    group_column: str | None = None
    split_column: str | None = None
    label_type: LabelType = "auto"
    missing_labels: str | list[str] | None = None
    empty_labels: EmptyLabels = "auto"
    label_separator: str | None = None
    decimal_mark: DecimalMark = "auto"
    masks: str | None = None
    mask_values: str | None = None
    boxes: str | list[str] | None = None
    box_format: BoxFormat = "auto"
    split: str | None = None
    val_split: str | None = None
    # Validation images may be stored in another way than the training images: their paths may
    # start elsewhere, or be in another column.
    for_validation: bool = False
    # Set by the reader of a table with semicolons, as saved in countries that write 1.234 for 1234.
    semicolons: bool = False
    extra_columns: tuple[str, ...] = ()  # only training reads them, so this is no flag
    # For what annotations are sought: `boxes`, `masks` (their polygons), or `auto` for boxes where
    # there are no other targets. Commands that cannot use them leave it empty, and read none.
    sought: str = ""

    def __post_init__(self) -> None:
        for name, kind in _CHOICES.items():
            choices = get_args(kind)
            if (value := getattr(self, name)) not in choices:
                raise ConfigError(f"{option(name)} is one of {', '.join(choices)}, not {value}.")

    @classmethod
    def of(cls, data: Data[Any]) -> "ReadOptions":
        extra_columns = tuple(_as_list(data.extra_columns))
        return cls(**{name: getattr(data, name) for name in NAMES}, extra_columns=extra_columns)

    @classmethod
    def take_from(cls, arguments: dict[str, Any]) -> "ReadOptions":
        """Remove the options from a function's keyword arguments."""
        given = {name: arguments.pop(name, None) for name in NAMES}
        return cls(**{name: value for name, value in given.items() if value is not None})

    def validating(self) -> "ReadOptions":
        """The same options, for the validation images."""
        return replace(self, for_validation=True)

    def with_label_type(self, label_type: Any) -> "ReadOptions":
        """Unless the user has stated one."""
        return replace(self, label_type=label_type) if self.label_type == "auto" else self

    def for_targets(self, kind: str) -> "ReadOptions":
        """For a task that needs this kind of targets, of which a collection may have several.

        `auto` is for a task that takes any kind.
        """
        if kind in ("boxes", "masks", "auto"):
            return replace(self, sought=kind)
        return replace(self.with_label_type(kind), sought="")

    @property
    def box_paths(self) -> list[str]:
        """What `boxes` names."""
        return [os.fspath(p) for p in _as_list(self.boxes) if os.fspath(p).lower() != NO_COLUMN]

    @property
    def needs_boxes(self) -> bool:
        """Whether boxes go before any masks."""
        return bool(self.box_paths) or self.sought == "boxes"

    @property
    def names_polygons(self) -> bool:
        """Whether `masks` names annotations, and not pictures."""
        return (self.masks or "").lower().endswith((".json", ".xml", ".txt", ".yaml", ".yml"))

    @property
    def seeks(self) -> bool:
        """Whether any annotations may be read."""
        return bool(self.sought or self.box_paths or self.names_polygons)

    @property
    def reads_boxes(self) -> bool:
        """Whether boxes are read where there are any."""
        is_open = not (self.boxes or self.label_type != "auto")
        return bool(self.box_paths) or (is_open and self.sought in ("boxes", "auto"))

    def stated(self, names: Iterable[str]) -> list[str]:
        """Those of these options that the user has set."""
        return [name for name in names if getattr(self, name) != getattr(DEFAULTS, name)]

    def as_flags(self) -> list[str]:
        """The options that are set, for a command that a message suggests."""
        values = {name.replace("_", "-"): getattr(self, name) for name in self.stated(NAMES)}
        return [f"--{flag}={item}" for flag, value in values.items() for item in _as_list(value)]

    @property
    def label_columns(self) -> list[str]:
        return _as_list(self.label_column)

    @property
    def group_header(self) -> str | None:
        """`group_column`, if it names a column."""
        return None if self.group_column == NO_COLUMN else self.group_column

    @functools.cached_property
    def missing_marks(self) -> frozenset[str]:
        """The cells that `missing_labels` lists."""
        listed = _as_list(self.missing_labels)
        return frozenset(mark.strip() for each in listed for mark in str(each).split(",")) - {""}


NAMES = tuple(
    f.name
    for f in fields(ReadOptions)
    if f.type is not bool and f.name not in ("extra_columns", "sought")
)
DEFAULTS = ReadOptions()


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def option(name: str) -> str:
    """An option as messages name it: its config key and its flag."""
    if name == "extra_columns":
        return f"data.{name}"
    return f"data.{name} (--{name.replace('_', '-')})"
