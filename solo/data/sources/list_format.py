"""What lets a list that solo wrote read back unchanged, even after a spreadsheet has saved it.

Text that would be run as a formula, or be stripped, has an apostrophe in front. And where guessing
would misread the list, its last column is empty, and has a header that states the reading:
`solo:label_column=grade&label_type=classes&group_column=patient`. A header survives sorting,
filtering and renaming, as neither a comment nor a second file does.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self
from urllib.parse import parse_qs, urlencode

from solo import storage
from solo.data.sources.options import ReadOptions

_PREFIX = "solo:"
_LABEL_KEYS = ("label_type", "missing_labels", "empty_labels", "label_separator")
_IMAGE_KEYS = ("root", "path_column", "masks", "empty_labels", "boxes", "box_format")
_FORMULA_STARTS = tuple("=+-@")
# A spreadsheet drops the zeros of 007, and the last digits of a long number.
_FRAGILE_NUMBER = re.compile(r"0\d+|\d{16,}")
_STRAY_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")  # of a file name that is not UTF-8


def _needs_apostrophe(text: str) -> bool:
    bare = text.lstrip("'")
    return bare.startswith(_FORMULA_STARTS) or bare != bare.strip()


def escaped(text: str, is_id: bool = False) -> str:
    """The cell for `text`. An id also keeps all its digits in a spreadsheet."""
    is_fragile = _FRAGILE_NUMBER.fullmatch(text.lstrip("'")) and (is_id or text.startswith("'"))
    return f"'{text}" if is_fragile or _needs_apostrophe(text) else text


def unescaped(cell: str) -> str:
    """The text in a cell, without the spaces around it."""
    cell = _STRAY_BYTE.sub(lambda match: chr(int(match[1], 16)), cell)
    if cell.startswith("'") and escaped(cell[1:], is_id=True) == cell:
        return cell[1:]
    return cell.strip()


@dataclass(frozen=True)
class Opened:
    """What a collection was opened from: its paths, and the options that chose its images."""

    paths: tuple[str, ...]
    keys: Mapping[str, str]

    @classmethod
    def of(cls, paths: Sequence[str], options: ReadOptions) -> Self:
        """From absolute `paths`."""
        stated = [key for key in options.stated(_IMAGE_KEYS) if key != "boxes"]
        keys = {key: os.fspath(getattr(options, key)) for key in stated}
        if places := [storage.absolute(p) if storage.exists(p) else p for p in options.box_paths]:
            keys["boxes"] = "\n".join(places)
        if "root" in keys:
            keys["root"] = storage.absolute(keys["root"])
        return cls(tuple(paths), keys)

    def box_keys(self) -> dict[str, Any]:
        """The options with which its boxes are read."""
        keys = {key: value for key, value in self.keys.items() if key != "masks"}
        return {k: value.split("\n") if k == "boxes" else value for k, value in keys.items()}


@dataclass(frozen=True)
class Hints:
    """What the last header of a list says.

    Args:
        keys: keys of the `data` block, which apply unless the user states them.
        masks: the column with the paths of masks.
        label_copy: a column that repeats the labels, under the header that the user gave them.
        ignored: columns that hold neither labels nor splits, whatever they look like.
        whole: the collection that holds the images and masks, if they are no files of their own.
    """

    keys: Mapping[str, Any] = field(default_factory=dict)
    masks: str | None = None
    label_copy: str | None = None
    ignored: tuple[str, ...] = ()
    whole: Opened | None = None

    def header(self) -> str:
        """The header that `of` reads."""
        entries = {**self.keys, "masks": self.masks, "copy": self.label_copy, "skip": self.ignored}
        if self.whole:
            entries |= {"in": self.whole.paths} | {f"in_{k}": v for k, v in self.whole.keys.items()}
        stated = {key: value for key, value in entries.items() if value}
        return _PREFIX + urlencode(stated, doseq=True, safe="|/", errors="surrogateescape")

    @classmethod
    def of(cls, headers: Sequence[str]) -> Self:
        """From a table's headers. What they say of columns that are gone is dropped."""
        text = next(filter(is_hint, headers), _PREFIX).removeprefix(_PREFIX)
        entries = parse_qs(text, errors="surrogateescape")

        def columns(key: str) -> list[str]:
            return [header for header in entries.get(key, ()) if header in headers]

        def column(key: str) -> str | None:
            return next(iter(columns(key)), None)

        keys: dict[str, Any] = {key: entries[key][0] for key in _LABEL_KEYS if key in entries}
        keys |= {key: column(key) for key in ("path_column", "group_column", "split_column")}
        if entries.get("split_column") == ["none"]:
            keys["split_column"] = "none"
        keys |= {"label_column": columns("label_column") or columns("copy")}
        keys |= {"mask_values": entries.get("mask_values", [""])[0]}
        stated = {key: value for key, value in keys.items() if value}
        its_keys = {key: entries[f"in_{key}"][0] for key in _IMAGE_KEYS if f"in_{key}" in entries}
        whole = Opened(tuple(entries["in"]), its_keys) if "in" in entries else None
        return cls(stated, column("masks"), column("copy"), tuple(columns("skip")), whole)

    def completing(self, options: ReadOptions) -> ReadOptions:
        """`options`, with the list's own value for each key that they leave open."""
        keys = {k: v for k, v in self.keys.items() if not options.stated([k])}
        ours = [*self.keys.get("label_column", ()), self.label_copy or ""]
        asked = {name for given in options.label_columns for name in given.casefold().split(",")}
        if not asked <= {name for header in ours for name in header.casefold().split(",")}:
            keys = {key: value for key, value in keys.items() if key not in _LABEL_KEYS}
        return replace(options, **keys)


NO_HINTS = Hints()


def is_hint(header: str) -> bool:
    """Whether this is the header that states how a list is read."""
    return header.startswith(_PREFIX)
