"""Text and CSV lists of images with optional labels, as people and spreadsheets save them."""

import csv
import io
import json
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from solo.data.sources.folders import Files, is_image
from solo.errors import DataError, log

SUFFIXES = (".txt", ".csv", ".tsv", ".lst")
_LABEL = re.compile(r"(label|class|category|target)(s|es|[ _]?(name|id))?", re.IGNORECASE)
_TRIED_ROWS = 200

Rows = list[tuple[int, list[str]]]  # (line number, cells) for each row that is not blank


def read_list(path: str) -> Files:
    """Relative paths start from the list's own folder, or else from the current one."""
    try:
        content = Path(path).read_bytes()
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DataError(f'{path}, line {line}: not UTF-8. Save it as "CSV UTF-8".') from error
    root, separator, column = _layout(text, path)
    rows = list(_rows(text, separator, path))
    first = next(n for n, (_, cells) in enumerate(rows) if _names_image(root, _cell(cells, column)))
    header, rows = rows[first - 1][1] if first else [], rows[first:]
    rows = [(line, cells) for line, cells in rows if cells != header]  # lists joined end to end
    for line, cells in rows:
        if not _names_image(root, _cell(cells, column)):
            raise DataError(
                f"{path}, line {line}: {_cell(cells, column)!r} is not an image's path."
            )
    labels = _label_column(header if _cell(header, column) else [], rows, column, path)
    paths = [_native(root, cells[column]) for _, cells in rows]
    source = Files(
        root, paths, ["" if labels is None else _label(_cell(c, labels)) for _, c in rows]
    )
    _warn_of_near_twins(source.classes, path)
    return source


def _warn_of_near_twins(classes: list[str], path: str) -> None:
    """`Cat` beside `cat` is mostly a slip, but `A` beside `a` may not be."""
    seen: dict[str, str] = {}
    for name in classes:
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".\0")
        if seen.setdefault(plain, name) != name:
            log.warning("%s: the labels %r and %r are two classes.", path, seen[plain], name)


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _label(text: str) -> str:
    """A column of whole numbers with a gap in it is saved as 1.0 or 1,0."""
    return re.sub(r"^(\d+)[.,]0{1,2}$", r"\1", text)


def _native(root: str, path: str) -> str:
    if "\\" in path and not os.path.exists(os.path.join(root, path)):
        path = path.replace("\\", "/")
    return os.path.expanduser(path)


def _exists(root: str, cell: str) -> bool:
    return os.path.isfile(os.path.join(root, _native(root, cell)))


def _names_image(root: str, cell: str) -> bool:
    return "\0" not in cell and (is_image(cell) or _exists(root, cell))


def _rows(text: str, separator: str, path: str) -> Iterator[tuple[int, list[str]]]:
    """The separator "" means a path on each line, and " " a path and then one word."""
    lines = io.StringIO(text, newline=None)
    table: Iterator[list[str]]
    if separator in ("", " "):
        table = (line.rsplit(None, 1) if separator else [line] for line in lines)
    else:
        table = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for number, row in enumerate(table, 1):
            cells = [cell.strip() for cell in row]
            if any(cells) and not (cells[0].startswith("#") and not any(map(is_image, cells))):
                yield getattr(table, "line_num", number), cells
    except csv.Error as error:
        raise DataError(f"{path}: {error}. Is a quotation mark left open?") from error


def _layout(text: str, path: str) -> tuple[str, str, int]:
    """(root, separator, column of the paths): the reading under which the most files exist."""
    found: dict[tuple[str, str, int], int] = {}
    start = "\n".join(line for line in text[:200_000].splitlines() if line.strip(" ,;\t"))
    start = "\n".join(start.split("\n")[:_TRIED_ROWS])
    for root in dict.fromkeys((os.path.dirname(path), os.getcwd())):
        for separator in ("\t", ";", ",", "|", " ", ""):
            rows = [cells for _, cells in _rows(start, separator, path)]
            for column in range(max(map(len, rows), default=0)):
                cells = (_cell(row, column) for row in rows)
                found[root, separator, column] = sum(_exists(root, cell) for cell in cells)
    best = max(found, key=found.__getitem__, default=None)
    if best is None or not found[best]:
        raise DataError(
            f"{path} names no image that exists. Paths must be absolute, or relative to the list."
        )
    return best


def _label_column(header: list[str], rows: Rows, paths: int, path: str) -> int | None:
    named = [n for n, name in enumerate(header) if _LABEL.fullmatch(name) and n != paths]
    if named:
        return named[0]
    used = {n for _, cells in rows for n, cell in enumerate(cells) if cell and n != paths}
    # A column in which no value comes twice counts the rows, or describes them.
    others = [
        n for n in sorted(used) if len(rows) < 20 or len({_cell(c, n) for _, c in rows}) < len(rows)
    ]
    if len(others) > 1:
        raise DataError(
            f"{path} has {len(others)} columns beside the paths, and none is headed `label`. Give "
            "one that header, or keep only the paths."
        )
    if others and _cell(header, others[0]):
        log.warning("%s: the column %r is taken for the labels.", path, header[others[0]])
    return others[0] if others else None
