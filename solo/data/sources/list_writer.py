"""Writing some images of a collection as a CSV list that reads back as the same collection."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from solo.data.boxes.columns import by_header
from solo.data.infer import cells
from solo.data.infer.columns import are_paths, guess_roles
from solo.data.infer.labels import ONLY_EMPTY, UNKNOWN
from solo.data.infer.tables import Labels, Table, TableRows
from solo.data.sources.base import Chain, Source, Subset
from solo.data.sources.folders import Files
from solo.data.sources.labels import group_ids, group_name
from solo.data.sources.list_format import Hints, Opened, escaped, is_hint
from solo.data.sources.options import DEFAULTS
from solo.data.sources.splits import ALL
from solo.data.sources.targets import Masks, MultiLabels, Numbers, Pictures
from solo.data.sources.text import Coded, Names
from solo.errors import DataError, SoloError
from solo.serialization import write_csv

__all__ = ["list_rows", "write_list"]

_PATH = "path"
_LABEL = "label"
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")
_PLAIN_LABEL = re.compile(r"[^\s|;,\[\]'\"]([^|;,\[\]'\"]*[^\s|;,\[\]'\"])?")

Column = Sequence[Any] | np.ndarray
NewLabels = Coded | Numbers | MultiLabels


def write_list(
    path: Path, source: Source, positions: Sequence[int] | np.ndarray | None = None, **how: Any
) -> None:
    """Write `list_rows(source, positions, **how)` to `path`."""
    write_csv(path, list_rows(source, positions, **how))


def list_rows(
    source: Source,
    positions: Sequence[int] | np.ndarray | None = None,
    *,
    extra: Mapping[str, Column] | None = None,
    labels: NewLabels | None = None,
    to_label: bool = False,
) -> Iterator[Sequence[Any]]:
    """The header and the rows, for `write_csv`.

    The columns are `path`, the labels, `extra`, and then the masks, the splits, the groups and all
    other columns of the table that `source` came from.

    Args:
        source: the collection.
        positions: which of its images to list; by default, all.
        extra: more columns, with a value for each position. They are never read as labels.
        labels: a label for each position, in place of the source's own.
        to_label: the list is for filling in labels, so it has a column for them in any case.
    """
    chosen = np.arange(len(source)) if positions is None else np.asarray(positions, np.int64)
    images = Subset(source, chosen)
    tables = images.table_rows.tables
    sheet = _Sheet({_PATH: [source.name(position) for position in chosen.tolist()]})
    if labels is None:
        _add_own_labels(sheet, images, tables, to_label)
    else:
        _add_labels(sheet, labels, [_LABEL], to_label)
    label_columns = dict(list(sheet.columns.items())[2:])
    for header, values in (extra or {}).items():
        sheet.ignored.append(sheet.add(header, values))
    for header in label_columns:  # only one stands before `extra`
        sheet.columns[header] = sheet.columns.pop(header)
    carried = _carried_columns(images.table_rows, with_labels=labels is not None)
    if source.description.boxes:  # which have no place in a row for each image
        box = by_header(list(carried))
        carried = {
            h: c for n, (h, c) in enumerate(carried.items()) if n not in (*box.numbers, box.cell)
        }
    if source.description.boxes or not are_files(source):
        sheet.whole = source.opened
    if isinstance(images.targets, Masks):
        sheet.keys["mask_values"] = images.description.keys().get("mask_values")
        if not sheet.whole:
            _add_masks(sheet, images.targets, tables)
    _add_splits(sheet, images, tables)
    if images.groups is not None:
        _add_groups(sheet, images.groups, carried, tables)
    for header, column in carried.items():
        sheet.ignored.append(sheet.add(header, column))
    return sheet.rows()


@dataclass
class _Sheet:
    """The columns of a list, and what must be said of them."""

    columns: dict[str, Column]
    keys: dict[str, Any] = field(default_factory=dict)
    masks: str | None = None
    label_copy: str | None = None
    ignored: list[str] = field(default_factory=list)
    whole: Opened | None = None

    def add(self, header: str, column: Column) -> str:
        """Returns the header that the column got."""
        wanted = f"({header})" if is_hint(header) else header
        header = wanted
        number = 1
        while header in self.columns:
            number += 1
            header = f"{wanted} ({number})"
        self.columns[header] = column
        return header

    def rows(self) -> Iterator[Sequence[Any]]:
        headers = [escaped(header) for header in self.columns]
        columns = [self._cells(header) for header in self.columns]
        if not self._explains_itself():
            headers.append(self._hints().header())
            columns.append(iter([""] * len(self.columns[_PATH])))
        yield headers
        yield from zip(*columns, strict=True)

    def _cells(self, header: str) -> Iterator[Any]:
        is_id = header == self.keys.get("group_column")
        may_be_numbers = header in self.ignored
        for value in self.columns[header]:
            if not isinstance(value, str):
                yield value
            elif may_be_numbers and _is_negative_number(value):
                yield Decimal(value)  # which is no formula, and keeps its digits
            else:
                yield escaped(value, is_id)

    def _hints(self) -> Hints:
        keys = {"path_column": _PATH, **self.keys}
        ignored = self.ignored
        if ignored and "label_column" in keys:  # nothing is left to guess
            keys.setdefault("split_column", "none")
            ignored = []
        return Hints(keys, self.masks, self.label_copy, tuple(ignored), self.whole)

    def _explains_itself(self) -> bool:
        """Whether guessing gives the right reading, as it does for plain classes."""
        if self.whole or self.masks or self.label_copy:
            return False
        if not self.keys and not self.ignored:
            return True
        is_plain = self.keys.keys() <= {"label_column", "label_type", "split_column"}
        if not is_plain or self.keys.get("label_type") != "classes":
            return False
        texts = {h: Names(map(str, column)) for h, column in self.columns.items() if h != _PATH}
        names = set(texts.get(_LABEL, ()))
        if any(cells.whole(name) != name for name in names) or any(map(are_paths, texts.values())):
            return False
        try:
            roles = guess_roles(texts, DEFAULTS, "")
        except SoloError:
            return False
        classes = Labels("classes", (_LABEL,), frozenset(names & {""}))
        return roles.labels == classes and roles.splits == self.keys.get("split_column")


def _is_negative_number(text: str) -> bool:
    return bool(_NEGATIVE_NUMBER.fullmatch(text)) and str(Decimal(text)) == text


def _add_own_labels(sheet: _Sheet, images: Source, tables: Sequence[Table], to_label: bool) -> None:
    """Under the headers that the user gave them."""
    headers = [_LABEL]
    for table in tables[:1]:
        if table.roles.labels:
            headers = [table.label_copy] if table.label_copy else list(table.roles.labels.columns)
    if len(headers) == 1 and headers[0].isdecimal():
        headers = [_LABEL]
    if isinstance(images.targets, MultiLabels) and not (images.targets.values == 1).any():
        headers = [] if images.targets.known.any() else headers  # no cell would name a label
    if isinstance(images.targets, Numbers | MultiLabels):
        _add_labels(sheet, images.targets, headers, to_label)
    elif images.classes:
        own = headers[0] if len(headers) == 1 else _LABEL
        _add_labels(sheet, images.class_names(), [own if to_label else _LABEL], to_label)
        if own != _LABEL and not to_label:
            sheet.label_copy = sheet.add(own, sheet.columns[_LABEL])
    elif to_label:
        header = sheet.add(headers[0] if len(headers) == 1 else _LABEL, [""] * len(images))
        sheet.keys |= {"label_column": header, "empty_labels": "unknown"}


def _add_labels(sheet: _Sheet, labels: NewLabels, headers: list[str], to_label: bool) -> None:
    """Sets of labels share a cell if there is one header, and else have a column each."""
    columns: Mapping[str, list[Any]]
    if isinstance(labels, Coded):
        sheet.keys["label_type"] = "classes"
        columns = {headers[0]: [labels.values[code] for code in labels.codes.tolist()]}
        if any(map(_looks_missing, filter(None, set(columns[headers[0]])))):
            sheet.keys["missing_labels"] = ONLY_EMPTY
    elif isinstance(labels, Numbers):
        sheet.keys |= {"label_type": "numbers", "missing_labels": ONLY_EMPTY}
        columns = {
            name: [float(str(value)) if math.isfinite(value) else "" for value in column]
            for name, column in zip(labels.names, labels.values.T, strict=True)
        }
    else:
        sheet.keys["label_type"] = "multilabel"
        is_partly_known = (labels.values[labels.known] == UNKNOWN).any()
        if len(headers) != 1 or is_partly_known:
            marks = np.array([0, 1, "?"], object)
            columns = dict(zip(labels.names, marks[labels.values.T].tolist(), strict=True))
        else:
            has_gaps = to_label or not labels.known.all()
            sheet.keys |= {"label_separator": "|", "empty_labels": "unknown" if has_gaps else None}
            columns = {
                headers[0]: [_set_cell(row, labels.names, has_gaps) for row in labels.values]
            }
    sheet.keys["label_column"] = [sheet.add(header, column) for header, column in columns.items()]


def _looks_missing(name: str) -> bool:
    return cells.is_missing(name) or cells.number(name) < 0


def _set_cell(flags: np.ndarray, names: list[str], has_gaps: bool) -> str:
    """`cat|dog`, or JSON for names that would be cut or changed."""
    if (flags == UNKNOWN).all() and len(flags):
        return ""
    present = [names[column] for column in np.flatnonzero(flags == 1)]
    is_plain = all(
        _PLAIN_LABEL.fullmatch(name) and not _looks_missing(name) and cells.whole(name) == name
        for name in present
    )
    if is_plain and (present or not has_gaps):
        return "|".join(present)
    return json.dumps(present, ensure_ascii=False)


def _carried_columns(origin: TableRows, with_labels: bool) -> dict[str, list[str]]:
    """The tables' cells for each image, but for those that the list has in its own words."""
    carried: dict[str, list[str]] = {}
    for table, places, rows in origin.by_table():
        roles = table.roles
        rewritten = {roles.masks, roles.splits}
        if roles.labels and not with_labels:
            is_one_hot = roles.labels.kind == "classes" and len(roles.labels.columns) > 1
            rewritten |= {table.label_copy, *(() if is_one_hot else roles.labels.columns)}
        for header, column in table.load().items():
            if header in rewritten and header != roles.groups:
                continue
            texts = list(column)
            if len(texts) != table.length:
                raise DataError(f"{table.where} has changed since it was read. Run this again.")
            own = carried.setdefault(header, [""] * len(origin.rows))
            for place, row in zip(places.tolist(), rows.tolist(), strict=True):
                own[place] = texts[row]
    return carried


def are_files(source: Pictures) -> bool:
    """Whether each image, and each mask, is a file of its own."""
    targets = getattr(source, "targets", None)
    if isinstance(targets, Masks) and not all(map(are_files, targets.sources)):
        return False
    if isinstance(source, Subset):
        return are_files(source.whole)
    if isinstance(source, Chain):
        return all(map(are_files, source.parts))
    return isinstance(source, Files)


def _add_masks(sheet: _Sheet, masks: Masks, tables: Sequence[Table]) -> None:
    header = next((table.roles.masks for table in tables if table.roles.masks), "mask")
    names = [masks.name(n) if known else "" for n, known in enumerate(masks.known.tolist())]
    sheet.masks = sheet.add(header, names)


def _add_splits(sheet: _Sheet, images: Source, tables: Sequence[Table]) -> None:
    """Images that were chosen by their split no longer know it, but their collection does."""
    positions = np.arange(len(images))
    while not images.splits and isinstance(images, Subset):
        positions = images.indexes[positions]
        images = images.whole
    if images.splits:
        codes, names = images.splits
        header = next((table.roles.splits for table in tables if table.roles.splits), "split")
        column = [names[code] or ALL for code in codes[positions].tolist()]
        sheet.keys["split_column"] = sheet.add(header, column)


def _add_groups(
    sheet: _Sheet, groups: np.ndarray, carried: dict[str, list[str]], tables: Sequence[Table]
) -> None:
    header = next((table.roles.groups for table in tables if table.roles.groups), "")
    names = carried.pop(header, [""] * len(groups))
    for place in np.flatnonzero(group_ids(names) != groups).tolist():
        names[place] = group_name(int(groups[place]))
    sheet.keys["group_column"] = sheet.add(header or "group", names)
