"""Giving a source its classes or targets, by the reading that `infer/labels.py` chose."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from solo.data.infer import cells
from solo.data.infer.description import Origin, Part, some
from solo.data.infer.labels import UNKNOWN, flag_table, guess_labels, is_empty_set, near_twins
from solo.data.infer.tables import Labels
from solo.data.sources.base import NO_GROUP, Source, in_order
from solo.data.sources.options import ReadOptions, option
from solo.data.sources.table_files import as_text
from solo.data.sources.targets import MultiLabels, Numbers
from solo.data.sources.text import Coded, composed, id_of

_GROUP_ID = re.compile(r"group:([0-7][0-9a-f]{15})")


def group_ids(names: Iterable[str]) -> np.ndarray:
    """(N,) numbers that are equal for one group, in whichever table it is named."""
    coded = Coded.of(names)
    return np.fromiter(map(_group_id, coded.values), np.int64)[coded.codes]


def _group_id(name: str) -> int:
    if cells.is_missing(name):
        return NO_GROUP
    if match := _GROUP_ID.fullmatch(name):
        return int(match[1], 16)
    return id_of(ascii(composed(cells.whole(name))).encode())


def group_name(group: int) -> str:
    """A cell for a group of which only the number is known, as in a pack."""
    return "" if group == NO_GROUP else f"group:{group:016x}"


def apply_labels(
    source: Source, columns: Mapping[str, Coded], reading: Labels, verbatim: bool = False
) -> None:
    """Give `source` its classes or targets. `verbatim` keeps a class `1.0` apart from `1`."""
    headers = list(reading.columns)
    first = columns[headers[0]]
    if reading.kind == "numbers":
        marks = zip(headers, reading.decimal_marks, strict=True)
        values = [_numbers(columns[header], reading, mark) for header, mark in marks]
        source.targets = Numbers(headers, np.stack(values, axis=1))
    elif reading.flags and reading.kind == "classes":
        is_set = flag_table(columns, reading.flags) == 1
        codes = np.where(is_set.any(1), is_set.argmax(1), len(headers))
        source.label_by(Coded(codes, [*headers, ""]))
    elif reading.flags:
        source.targets = MultiLabels(headers, flag_table(columns, reading.flags))
    elif reading.kind == "multilabel":
        source.targets = label_sets(first.codes, [_set(cell, reading) for cell in first.values])
    else:
        names = ["" if cell in reading.missing else cell for cell in first.values]
        source.label_by(first.renamed(names if verbatim else map(cells.whole, names)))


def _numbers(column: Coded, reading: Labels, mark: cells.DecimalMark) -> np.ndarray:
    values = [math.nan if c in reading.missing else cells.number(c, mark) for c in column.values]
    return np.array(values, np.float32)[column.codes]


def _set(cell: str, reading: Labels) -> list[str] | None:
    if cell in reading.missing:
        return None
    return [] if is_empty_set(cell) else cells.labels_in(cells.whole(cell), reading.separator)


def label_sets(codes: np.ndarray, sets: Sequence[Sequence[str] | None]) -> MultiLabels:
    """Row i has the labels `sets[codes[i]]`, where None is unknown."""
    names = in_order({label for labels in sets for label in labels or ()})
    columns = {name: column for column, name in enumerate(names)}
    rows = np.zeros((len(sets), len(names)), np.int8)
    for row, labels in zip(rows, sets, strict=True):
        if labels is None:
            row[:] = UNKNOWN
        else:
            row[[columns[label] for label in labels]] = 1
    return MultiLabels(names, rows[codes])


def describe_labels(source: Source, reading: Labels, origin: Origin = "column") -> None:
    """Record the reading in the source's description, with the keys that state it."""
    headers = reading.columns
    keys: dict[str, Any] = {
        "label_column": headers[0] if len(headers) == 1 else list(headers),
        "label_type": reading.kind,
    }
    if reading.separator:
        keys["label_separator"] = reading.separator
    if set(reading.decimal_marks) == {"comma"}:
        keys["decimal_mark"] = "comma"
    text = f"the {origin}{'s' * (len(headers) > 1)} {some(headers)}"
    source.describe(labels=Part(origin, text, keys))
    names = source.targets.names if isinstance(source.targets, MultiLabels) else source.classes
    if twins := near_twins(names):
        source.describe(f"{twins[0]!r} and {twins[1]!r} are two different labels.")
    marks = reading.missing | {cell for cell, flag in reading.flags.items() if flag == UNKNOWN}
    if marks := marks - {""}:
        source.describe(
            f"Read as a missing label: {some(sorted(marks))} ({option('missing_labels')})."
        )


def label_from_text(
    source: Source,
    columns: Mapping[str, Iterable[str]],
    options: ReadOptions,
    where: str,
    origin: Origin = "column",
) -> None:
    """Give `source` its classes or targets, from columns that are known to hold them."""
    if options.label_type != "none":
        coded = {header: Coded.of(column) for header, column in columns.items()}
        reading = guess_labels(coded, options, where)
        apply_labels(source, coded, reading)
        describe_labels(source, reading, origin)


def label_from_array(
    source: Source, name: str, values: np.ndarray, options: ReadOptions, where: str
) -> None:
    """From typed values, (N,) or (N, K), as arrays hold them."""
    if options.label_type == "none":
        return
    values = values.reshape(len(values), -1)
    names = [name] if values.shape[1] == 1 else [str(column) for column in range(values.shape[1])]
    if values.dtype.kind not in "biuf":
        label_from_text(source, {name: list(map(as_text, values[:, 0]))}, options, where, "array")
        return
    if len(names) > 1:
        are_numbers = not np.isin(values, (0, 1)).all()
    else:
        are_numbers = options.label_type == "auto" and (values[np.isfinite(values)] % 1).any()
    if are_numbers or options.label_type == "numbers":
        marks = [cells.number(mark) for mark in options.missing_marks]
        numbers = np.where(np.isin(values, marks), np.nan, values)
        source.targets = Numbers(names, numbers.astype(np.float32))
    else:
        columns = {
            header: list(map(as_text, column.tolist()))
            for header, column in zip(names, values.T, strict=True)
        }
        stated = options.with_label_type("classes") if len(names) == 1 else options
        label_from_text(source, columns, stated, where, "array")
    source.describe(labels=Part("array", f"the array {name}", {"label_column": name}))


def convert(source: Source, options: ReadOptions, where: str) -> None:
    """Read a source's classes as numbers or as label sets, or drop them, as `options` say."""
    if options.label_type == "none":
        if isinstance(source.targets, Numbers | MultiLabels):
            source.targets = None
        source.drop_labels()
    if source.targets or not source.classes or options.label_type not in ("numbers", "multilabel"):
        return
    codes, names = source.class_names()
    if options.label_type == "numbers":
        columns = {"label": Coded(codes, names)}
        apply_labels(source, columns, guess_labels(columns, options, where))
    else:
        source.targets = label_sets(codes, [[name] if name else None for name in names])
    source.drop_labels()


def explain_targets(source: Source, key: str) -> str | None:
    """Why a source with targets has no classes, as a sentence for the user."""
    if source.targets is None:
        return None
    if source.targets.kind == "masks":
        return (
            f"The images in {key} have segmentation masks and no classes. `solo evaluate` uses "
            "masks, and in pretraining only a method such as detcon does."
        )
    if source.targets.kind == "boxes":
        return f"The images in {key} have boxes and no classes. Only `solo finetune` learns boxes."
    what = "numbers" if source.targets.kind == "numbers" else "several labels for each image"
    return (
        f"The labels in {key} are {what}, so its images have no classes. Pretraining ignores "
        f"them, and `solo evaluate` uses them. If they are classes, set "
        f"{option('label_type')} to classes."
    )
