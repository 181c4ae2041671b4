"""Which of a table's columns hold the labels, the groups and the splits."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

import numpy as np

from solo.data.sources import labels
from solo.data.sources.base import Source
from solo.data.sources.finder import Finder
from solo.data.sources.folders import Files, is_image
from solo.data.sources.naming import MASK_WORDS
from solo.data.sources.options import ReadOptions, option
from solo.data.sources.splits import are_splits, split_word
from solo.data.sources.targets import ABSENT, Masks
from solo.data.sources.text import Coded, Names, id_of, words
from solo.errors import ConfigError, did_you_mean, log

Columns = Mapping[str, Iterable[str]]  # by their headers; each can be read many times

_LABEL = re.compile(r"(label|class|category|target)(s|es|[ _]?(name|id))?", re.IGNORECASE)
_SPLIT_WORDS = {"split", "set", "subset", "partition", "phase", "dataset", "usage"}
_FEW_ROWS = 20  # too few to tell anything from how often values repeat
_CELLS_TRIED = 200


def named_column(
    headers: Sequence[str], wanted: str, setting: str, where: str, optional: bool = False
) -> str | None:
    """The header that the user means by `wanted`. Only if `optional` can there be none."""
    alike = [header for header in headers if header.casefold() == wanted.strip().casefold()]
    if wanted in headers or alike:
        return wanted if wanted in headers else alike[0]
    if optional:
        return None
    advice = did_you_mean(wanted, headers) or f" Its columns are {_listed(headers)}."
    raise ConfigError(f"{option(setting)}: {where} has no column {wanted!r}.{advice}")


def _listed(headers: Sequence[str]) -> str:
    return ", ".join(headers[:12]) + (", ..." if len(headers) > 12 else "")


def annotate(
    source: Source, columns: Columns, options: ReadOptions, where: str, finder: Finder
) -> None:
    """Give `source` what the columns beside its paths say. `finder` is for paths of masks."""
    others = dict(columns)
    asked = _asked_label_columns(list(columns), options, where)
    if options.group_column:
        name = named_column(
            list(columns), options.group_column, "group_column", where, options.for_validation
        )
        if name:
            source.groups = labels.group_ids(others.pop(name))
    for name in list(others):
        if name not in asked and _may_hold_splits(name, others[name]):
            coded = Coded.of(others[name])
            if are_splits(coded.values):
                source.splits = coded.renamed(value or "other" for value in coded.values)
                del others[name]
    chosen = asked or _found_label_columns(others, len(source), where)
    if len(chosen) == 1 and _are_paths(columns[chosen[0]]):
        source.targets = _masks(columns[chosen[0]], finder)
    elif chosen:
        its_columns = {name: columns[name] for name in chosen}
        labels.label_from_text(source, its_columns, options.label_type, where)


def _may_hold_splits(header: str, cells: Iterable[str]) -> bool:
    """By its header, or because it holds nothing but words such as `train` and `test`."""
    if _SPLIT_WORDS.intersection(words(header)):
        return True
    first = set(islice(cells, _CELLS_TRIED)) - {""}
    only_splits = all(cell.lower() == split_word(cell) for cell in first)
    return bool(first) and only_splits and not _LABEL.fullmatch(header)


def _asked_label_columns(headers: list[str], options: ReadOptions, where: str) -> list[str]:
    wanted = []
    for name in options.label_columns:
        wanted += [name] if name in headers else name.split(",")
    found = [
        named_column(headers, n, "label_column", where, options.for_validation) for n in wanted
    ]
    return [name for name in found if name]


def _found_label_columns(columns: Columns, rows: int, where: str) -> list[str]:
    named = [name for name in columns if _LABEL.fullmatch(name)]
    named += [n for n in columns if MASK_WORDS.intersection(words(n)) and _are_paths(columns[n])]
    if named:
        return named[:1]
    usable = [name for name, cells in columns.items() if _may_hold_labels(cells, rows)]
    if len(usable) == 1 and not usable[0].isdecimal():  # columns without headers are numbered
        log.warning("%s: the column %r is taken for the labels.", where, usable[0])
    if len(usable) < 2 or all(labels.yes_or_no(columns[name]) is not None for name in usable):
        return usable
    log.warning(
        f"{where} is read without labels, because none of its columns ({_listed(usable)}) is "
        f"headed `label`. Set {option('label_column')} to one of them, or to several."
    )
    return []


def _may_hold_labels(cells: Iterable[str], rows: int) -> bool:
    """A column in which no value comes twice counts or describes the rows, unless it measures."""
    first = [cell for cell in islice(cells, _CELLS_TRIED) if cell]
    if not any(cells):
        return False
    if rows < _FEW_ROWS or len(set(first)) < len(first) or _are_paths(first):
        return True
    if any(labels.number(cell) % 1 > 0 for cell in first):
        return True
    ids = np.fromiter((id_of(cell.encode(errors="replace")) for cell in cells), np.int64)
    return len(np.unique(ids)) < rows


def _are_paths(cells: Iterable[str]) -> bool:
    first = list(islice((cell for cell in cells if not labels.is_missing(cell)), _CELLS_TRIED))
    return bool(first) and all(map(is_image, first))


def _masks(cells: Iterable[str], finder: Finder) -> Masks:
    known = np.fromiter((not labels.is_missing(cell) for cell in cells), bool)
    files = Files(finder.root, Names(finder.path(cell) or cell for cell in cells))
    return Masks.at(files, np.where(known, np.arange(len(known)), ABSENT))
