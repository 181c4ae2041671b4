"""What the values in label columns mean: classes, numbers, several labels, or no label."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from solo.batch import NO_LABEL
from solo.data.sources.base import NO_GROUP, Source, in_order
from solo.data.sources.options import option
from solo.data.sources.targets import MultiLabels, Numbers
from solo.data.sources.text import Coded, composed, id_of, words
from solo.errors import DataError, log

_MISSING = {"", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "null", "none", "nil"}
_MISSING |= {"\\n", "?", "-", "--", "–", "—", ".", "unlabeled", "unlabelled", "missing"}
_MISSING_NUMBERS = {-1, -9, -99, -100, -999, -9999}
_NUMBER = re.compile(r"[+−-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
# 1,234.5 or 1.234,5 or 1 234. A lone comma or point is a decimal one.
_GROUPED = re.compile(r"[+−-]?[1-9]\d{0,2}([,.'’ ])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
_DOUBTFUL = re.compile(r"[+−-]?[1-9]\d{0,2},\d{3}")
_WHOLE = re.compile(r"(-?\d+)[.,]0{1,2}")
_CLASS_WORDS = {"label", "labels", "class", "classes", "category", "id", "identity", "code"}
_YES_NO = {"1": 1, "true": 1, "yes": 1, "y": 1, "x": 1, "0": 0, "false": 0, "no": 0, "n": 0}
_FEW_ROWS = 20  # too few to tell anything from how often values repeat
_MOST_GRADES = 10


def is_missing(text: str) -> bool:
    return text.lower() in _MISSING


def number(text: str) -> float:
    """NaN if `text` is not a number."""
    text = unicodedata.normalize("NFKC", text)
    if not _NUMBER.fullmatch(text):
        grouped = _GROUPED.fullmatch(text)
        if not grouped:
            return math.nan
        text = text.replace(grouped[1], "")
    return float(text.replace(",", ".").replace("−", "-"))


def group_ids(cells: Iterable[str]) -> np.ndarray:
    ids = (
        NO_GROUP if is_missing(cell) else id_of(ascii(composed(_whole(cell))).encode())
        for cell in cells
    )
    return np.fromiter(ids, np.int64)


def _whole(text: str) -> str:
    """A column of whole numbers with a gap in it is saved as 1.0 or 1,0."""
    match = _WHOLE.fullmatch(text)
    return match[1] if match else text


def label_from_text(
    source: Source, columns: Mapping[str, Iterable[str]], label_type: str, where: str
) -> None:
    """Give `source` its classes or targets, from columns of a table. Each is read many times."""
    if len(columns) > 1:
        _label_from_columns(source, columns, label_type, where)
        return
    [(name, cells)] = columns.items()
    if label_type == "numbers" or (label_type == "auto" and _are_measurements(name, cells)):
        source.targets = Numbers([name], _numbers(cells, name, where)[:, None])
        return
    coded = Coded.of(cells)
    coded = _without_gaps(coded.renamed(map(_whole, coded.values)), where)
    separator = _separator(coded.values, label_type == "multilabel")
    if label_type == "multilabel" or (label_type == "auto" and separator):
        source.targets = label_sets(coded.codes, [_parts(v, separator) for v in coded.values])
    else:
        source.label_by(coded)
        _warn_of_near_twins(source.classes, where)
        if label_type == "auto":
            _warn_of_joined_names(source.classes, where)
            _warn_of_stray_text(source.classes, name, where)


def _are_measurements(name: str, cells: Iterable[str]) -> bool:
    values = []
    for cell in cells:
        value = number(cell)
        if not math.isnan(value):
            values.append(value)
        elif not is_missing(cell):
            return False
    distinct = np.unique(values)
    if (distinct % 1).any():  # a few such values, each many times, are grades
        return len(distinct) > min(_MOST_GRADES, len(values) / 4)
    names_classes = not name or bool(_CLASS_WORDS.intersection(words(name)))
    return not names_classes and len(values) >= _FEW_ROWS and len(distinct) > len(values) / 2


def _numbers(cells: Iterable[str], name: str, where: str) -> np.ndarray:
    def parse(cell: str) -> float:
        value = number(cell)
        if math.isnan(value) and not is_missing(cell):
            raise DataError(
                f"{where}: {cell!r} in the column {name!r} is not a number. Correct it, or name "
                f"another column with {option('label_column')}."
            )
        return value

    values = np.fromiter(map(parse, cells), np.float32)
    _warn_of_doubtful_commas(cells, name, where)
    negative = values < 0
    marks = set(np.unique(values[negative]).tolist())
    if len(marks) == 1 and marks <= _MISSING_NUMBERS:
        values[negative] = np.nan
    return values


def _without_gaps(coded: Coded, where: str) -> Coded:
    """With "" for each mark of a missing value."""
    gaps = {value for value in coded.values if is_missing(value)}
    others = [value for value in coded.values if value not in gaps]
    negative = [value for value in others if number(value) < 0]
    if all(number(value) in _MISSING_NUMBERS for value in negative) and set(others) != {"-1", "1"}:
        gaps.update(negative)
    for mark in sorted(gaps):
        if _is_spelled_like(mark, others):
            gaps.remove(mark)
            log.warning(
                "%s: %r is read as a class. If it marks a missing label, empty those cells.",
                where,
                mark,
            )
    return coded.renamed("" if value in gaps else value for value in coded.values)


def _is_spelled_like(mark: str, classes: list[str]) -> bool:
    """`none` beside `mild` and `severe`, or `NA` beside `EU` and `AS`."""
    if mark == "NA":
        return bool(classes) and all(len(name) == 2 and name.isupper() for name in classes)
    if mark in ("none", "missing"):
        return bool(classes) and all(name.islower() for name in classes)
    return mark in ("None", "Missing") and bool(classes) and all(c[0].isupper() for c in classes)


def _parts(cell: str, separator: str) -> list[str]:
    parts = cell.strip("[]").split(separator) if separator else [cell]
    return [name for part in parts if (name := composed(part.strip(" '\"")))]


def _separator(values: list[str], certain: bool) -> str:
    """What stands between the labels in a cell, or "" if each cell is one class's name."""
    cells = [value for value in values if value]
    if cells and all(cell[0] == "[" and cell[-1] == "]" for cell in cells):
        return "," if any("," in cell for cell in cells) else " "
    for separator in "|;, ":
        sets = [_parts(cell, separator) for cell in cells]
        if any(len(labels) > 1 for labels in sets) and (certain or _recombine(sets, separator)):
            return separator
    return ""


def _recombine(sets: list[list[str]], separator: str) -> bool:
    """Whether the parts act as labels of their own. Those of `great white shark` do not."""
    alone = {labels[0] for labels in sets if len(labels) == 1}
    places = defaultdict(set)
    for labels in sets:
        for place, label in enumerate(labels):
            places[label].add((place, len(labels) > 1))
    several = [labels for labels in sets if len(labels) > 1]
    if len({frozenset(labels) for labels in several if len(set(labels)) > 1}) < 2:
        return False
    if all(alone.issuperset(labels) for labels in several):
        return True
    moving = sum(len(found) > 1 for found in places.values())
    if separator in "|;":
        return moving > 0
    return len(places) < len(sets) and moving > len(places) / 3


def label_sets(codes: np.ndarray, sets: Sequence[Sequence[str] | None]) -> MultiLabels:
    """Row i has the labels `sets[codes[i]]`, where None is unknown."""
    names = in_order({label for labels in sets for label in labels or ()})
    columns = {name: column for column, name in enumerate(names)}
    rows = np.zeros((len(sets), len(names)), np.int8)
    for row, labels in zip(rows, sets, strict=True):
        if labels is None:
            row[:] = -1
        else:
            row[[columns[label] for label in labels]] = 1
    return MultiLabels(names, rows[codes])


def yes_or_no(cells: Iterable[str]) -> np.ndarray | None:
    """1, 0, and -1 for a gap or "uncertain"; or None if the column holds anything else."""
    values = []
    meanings: dict[str, int] = {}
    for cell in cells:
        if cell not in meanings:
            text = _whole(cell).lower()
            if text not in _YES_NO and text != "-1" and not is_missing(text):
                return None
            meanings[cell] = _YES_NO.get(text, -1)
        values.append(meanings[cell])
    return np.array(values, np.int8)


def _label_from_columns(
    source: Source, columns: Mapping[str, Iterable[str]], label_type: str, where: str
) -> None:
    flags = [found for cells in columns.values() if (found := yes_or_no(cells)) is not None]
    if label_type != "numbers" and len(flags) == len(columns):
        label_from_flags(source, list(columns), np.stack(flags, axis=1), label_type, where)
    elif label_type in ("auto", "numbers"):
        values = [_numbers(cells, name, where) for name, cells in columns.items()]
        source.targets = Numbers(list(columns), np.stack(values, axis=1))
    else:
        raise DataError(
            f"{where}: several columns in {option('label_column')} must each hold 0 and 1, or "
            "numbers. For classes, name one column."
        )


def label_from_flags(
    source: Source, names: list[str], flags: np.ndarray, label_type: str, where: str
) -> None:
    """`flags` is (N, K). They are classes if no row has more than one set."""
    counts = (flags == 1).sum(1)
    if label_type != "multilabel" and counts.max(initial=0) <= 1:
        codes = np.where(counts == 1, flags.argmax(1), len(names))
        source.label_by(Coded(codes, [*names, ""]))
    elif label_type == "classes":
        raise DataError(f"{where} gives some images several labels, so they are not classes.")
    else:
        if not (flags == 0).any():  # only the labels that are present are ticked
            flags = np.maximum(flags, 0)
        source.targets = MultiLabels(names, flags.astype(np.int8))


def label_from_array(
    source: Source, name: str, values: np.ndarray, label_type: str, where: str
) -> None:
    """From typed values, (N,) or (N, K), as arrays and Parquet files hold them."""
    values = values.reshape(len(values), -1)
    names = [str(column) for column in range(values.shape[1])]
    if values.dtype.kind not in "biuf":
        cells = [as_text(value) for value in values[:, 0]]
        label_from_text(source, {name: cells}, label_type, where)
    elif len(names) > 1 and label_type != "numbers" and np.isin(values, (0, 1)).all():
        label_from_flags(source, names, values.astype(np.int8), label_type, where)
    elif len(names) > 1 or label_type == "numbers" or _has_fractions(values, label_type):
        source.targets = Numbers(names if len(names) > 1 else [name], values.astype(np.float32))
    else:
        distinct, codes = np.unique(values[:, 0], return_inverse=True)
        texts = ["" if v == NO_LABEL else _whole(as_text(v)) for v in distinct.tolist()]
        source.label_by(Coded(codes, texts))


def _has_fractions(values: np.ndarray, label_type: str) -> bool:
    return label_type == "auto" and bool((values[np.isfinite(values)] % 1).any())


def as_text(value: Any) -> str:
    """A typed value as a table's cell would hold it."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, list):
        return f"[{','.join(map(as_text, value))}]"
    return "" if value is None or value != value else str(value).strip()


def convert(source: Source, label_type: str, where: str) -> None:
    """Read a source's classes as numbers or as label sets, if `label_type` says so."""
    if source.targets or not source.classes or label_type not in ("numbers", "multilabel"):
        return
    codes, names = source.class_names()
    if label_type == "numbers":
        source.targets = Numbers(["label"], _numbers(names, "label", where)[codes, None])
    else:
        source.targets = label_sets(codes, [[name] if name else None for name in names])
    source.drop_labels()


def _warn_of_near_twins(classes: list[str], where: str) -> None:
    """`Cat` beside `cat` is mostly a slip, but `A` beside `a` may not be."""
    seen: dict[str, str] = {}
    for name in classes:
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".\0")
        if seen.setdefault(plain, name) != name:
            log.warning("%s: the labels %r and %r are two classes.", where, seen[plain], name)


def explain_targets(source: Source, key: str) -> str | None:
    """Why a source with targets has no classes, as a sentence for the user."""
    if source.targets is None:
        return None
    what = {
        "numbers": "numbers",
        "multilabel": "several labels for each image",
        "masks": "segmentation masks",
    }[source.targets.kind]
    advice = f" If they are classes, set {option('label_type')} to classes."
    return (
        f"The labels in {key} are {what}, so its images have no classes. Pretraining ignores "
        f"them, and `solo evaluate` uses them.{'' if source.targets.kind == 'masks' else advice}"
    )


def _warn_of_doubtful_commas(cells: Iterable[str], name: str, where: str) -> None:
    with_comma = (cell for cell in cells if "," in cell)
    first = next(with_comma, "")
    if _DOUBTFUL.fullmatch(first) and all(map(_DOUBTFUL.fullmatch, with_comma)):
        log.warning(
            f"{where}: {first!r} in the column {name!r} is read as {number(first):g}. If the comma "
            "separates thousands, save the table without such separators."
        )


def _warn_of_stray_text(classes: list[str], name: str, where: str) -> None:
    """One cell such as `#DIV/0!` turns a column of measurements into classes."""
    fractions = sum(number(value) % 1 > 0 for value in classes)
    stray = [value for value in classes if math.isnan(number(value))]
    if 0 < len(stray) < fractions:
        log.warning(
            f"{where}: the column {name!r} is read as {len(classes)} classes, because "
            f"{stray[0]!r} is not a number. If it holds numbers, correct or empty that cell."
        )


def _warn_of_joined_names(classes: list[str], where: str) -> None:
    known = set(classes)
    for name in classes:
        parts = set(re.split(r"[|;, ]+", name))
        if len(parts) > 1 and parts <= known:
            log.warning(
                f"{where}: {name!r} is read as one class. If it is several labels, set "
                f"{option('label_type')} to multilabel."
            )
            return
