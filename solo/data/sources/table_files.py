"""The rows of a text, CSV or JSON Lines file, as people and spreadsheets save them."""

import contextlib
import csv
import json
from collections.abc import Iterator
from itertools import islice
from typing import IO

from solo.data.sources.folders import is_image
from solo.data.sources.labels import as_text
from solo.errors import DataError

Row = tuple[int, list[str]]  # its line number, and its cells

# "" means a path on each line, and " " a path and then one word.
_SEPARATORS = ("\t", ";", ",", "|", " ", "")
_JSON_LINES = (".jsonl", ".ndjson")
_LINES_FOR_KEYS = 1000


def separators_of(path: str) -> tuple[str, ...]:
    """The ways in which the file's lines might be cut into cells."""
    return ("",) if path.lower().endswith(_JSON_LINES) else _SEPARATORS


def rows_of(path: str, separator: str) -> Iterator[Row]:
    """The rows that are neither blank nor comments. The keys of JSON Lines come as a header."""
    if path.lower().endswith(_JSON_LINES):
        return _json_rows(path)
    return _text_rows(path, separator)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[IO[str]]:
    try:
        with open(path, "rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
        with open(path, encoding=encoding) as file:
            yield file
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        with open(path, encoding=encoding, errors="replace") as file:
            line = next((n for n, text in enumerate(file, 1) if "\ufffd" in text), 1)
        raise DataError(f'{path}, line {line}: not UTF-8. Save it as "CSV UTF-8".') from error


def _text_rows(path: str, separator: str) -> Iterator[Row]:
    with _opened(path) as file:
        table: Iterator[list[str]]
        if separator in ("", " "):
            table = (line.rsplit(None, 1) if separator else [line] for line in file)
        else:
            table = csv.reader(file, delimiter=separator, skipinitialspace=True)
        try:
            for number, row in enumerate(table, 1):
                cells = [cell.strip() for cell in row]
                if any(cells) and not (cells[0].startswith("#") and not any(map(is_image, cells))):
                    yield getattr(table, "line_num", number), cells
        except csv.Error as error:
            raise DataError(f"{path}: {error}. Is a quotation mark left open?") from error


def _json_rows(path: str) -> Iterator[Row]:
    first = islice(_json_objects(path), _LINES_FOR_KEYS)
    keys = list(dict.fromkeys(key for _, values in first for key in values))
    yield 0, keys
    for number, values in _json_objects(path):
        yield number, [as_text(values.get(key)) for key in keys]


def _json_objects(path: str) -> Iterator[tuple[int, dict[str, object]]]:
    with _opened(path) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                values = json.loads(line.lstrip("\ufeff"))  # files that were joined end to end
            except (json.JSONDecodeError, RecursionError) as error:
                raise DataError(f"{path}, line {number}: not JSON ({error}).") from error
            if not isinstance(values, dict):
                raise DataError(f'{path}, line {number}: it must be like {{"file_name": ...}}.')
            yield number, {key.strip(): value for key, value in values.items()}
