"""Tables with a row for each box, or with an image's boxes in one cell."""

import ast
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from solo.data.boxes import label_studio
from solo.data.boxes.columns import BoxColumns, by_header
from solo.data.boxes.documents import (
    MALFORMED,
    ONE_CLASS,
    UNSTATED,
    Document,
    Four,
    Object,
    Record,
    class_name,
    four,
    is_true,
    reason,
    stated_size,
)
from solo.data.infer.cells import is_missing
from solo.data.infer.columns import group_kind, named_column, names_splits
from solo.data.infer.description import some
from solo.data.sources.list_format import is_hint
from solo.data.sources.options import NO_COLUMN, ReadOptions, option
from solo.data.sources.table_files import Row
from solo.errors import ConfigError, DataError

TABLE = "table"
_NO_LABELS = re.compile(
    r"source|annotat|author|date|time|.*_at$|url|folder|pose|note|comment|is_?[a-z]|.*id$|"
    r"difficult|truncated|occluded",
    re.IGNORECASE,
)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
_CERTAIN = re.compile(r"(1([.,]0*)?)?")  # as a confidence
_MOST_CLASSES = 1000


def with_stated(columns: BoxColumns, options: ReadOptions, path: str) -> BoxColumns:
    """With the columns that the user has named."""

    def position(name: str | None, key: str, found: int | None) -> int | None:
        if not name:
            return found
        if name.isdecimal() and name not in columns.header and 0 < int(name) <= len(columns.header):
            return int(name) - 1
        header = named_column(columns.header, name, key, path, options.for_validation)
        return found if header is None else columns.header.index(header)

    image = position(options.path_column, "path_column", columns.image)
    if image is None:
        raise ConfigError(f"{path}: set {option('path_column')} to the column of the images.")
    if options.label_columns == [NO_COLUMN]:
        return replace(columns, image=image, label=None)
    asked = next(iter(options.label_columns), "")
    header, _, key = asked.partition(".")
    if key and asked not in columns.header and header in columns.header:
        return replace(columns, image=image, label=columns.header.index(header), label_key=key)
    return replace(columns, image=image, label=position(asked, "label_column", columns.label))


def read_table(
    rows: Iterable[Row],
    columns: BoxColumns,
    path: str,
    options: ReadOptions,
    class_names: Mapping[int, str] | None = None,
) -> Document:
    """`columns` are from `with_stated`. `class_names` are for a cell that has only numbers."""
    assert columns.image is not None
    header = list(columns.header)
    document = Document(path, TABLE, columns.layout, [], is_relative=columns.in_percent or None)
    document.is_prediction = any(map(is_hint, header))
    reader = _Reader(columns, document, options, class_names or {})
    records: dict[str, Record] = {}
    for line, cells in rows:
        if line < columns.first_line or cells == header:
            continue
        try:
            if any(cells[len(header) :]):
                raise ValueError(f"{len(cells)} cells, where the table has {len(header)} columns")
            cells = cells + [""] * (len(header) - len(cells))
            if not (image := cells[columns.image]):
                raise ValueError("the row names no image")
            if image not in records:
                size = stated_size(*(cells[n] for n in columns.size)) if columns.size else UNSTATED
                records[image] = Record(image, size, [])
            objects = reader.objects(cells)
            if reader.is_label_studios:  # a row is a whole annotation, and the last one counts
                records[image].objects.clear()
            records[image].objects.extend(objects)
        except (*MALFORMED, SyntaxError, MemoryError) as error:
            raise DataError(f"{path}, line {line}: {reason(error)}.") from error
    reader.refuse_unread_labels()
    document.records = list(records.values())
    return document


class _Reader:
    """Takes rows apart, and tells `document` what they show of the format."""

    def __init__(
        self,
        columns: BoxColumns,
        document: Document,
        options: ReadOptions,
        names: Mapping[int, str],
    ) -> None:
        self.columns = columns
        self.document = document
        self.options = options
        self.names = names
        self.is_label_studios = False
        self.unlabelled = 0  # boxes
        self.spare: dict[int, set[str]] = defaultdict(set)  # the texts in columns without a role
        document.names = list(names.values())

    def objects(self, cells: list[str]) -> list[Object]:
        columns = self.columns
        if columns.cell is None:
            texts = [cells[n] for n in columns.numbers]
            if all(map(is_missing, texts)):
                return []
            unit = 100 if columns.in_percent else 1
            found = [Object("", four([self._number(text) / unit for text in texts]))]
        elif is_missing(cells[columns.cell]):
            return []
        else:
            found = list(self._in_cell(_parsed(cells[columns.cell])))
        if columns.score is not None and not _CERTAIN.fullmatch(cells[columns.score]):
            self.document.is_prediction = True
        is_crowd = columns.crowd is not None and is_true(cells[columns.crowd])
        labels = self._labels(cells, len(found)) if not all(o.label for o in found) else []
        return [
            Object(each.label or labels[n], each.box, each.is_crowd or is_crowd, *each[3:])
            for n, each in enumerate(found)
        ]

    def _number(self, text: str) -> float:
        text = text.rstrip("% ") if self.columns.in_percent else text
        mark = self.options.decimal_mark
        if mark == "auto" and self.columns.separator != ";" and _THOUSANDS.fullmatch(text):
            raise ValueError(f"{text} has two readings. Set {option('decimal_mark')}")
        try:
            return float(text.replace(",", "" if mark == "point" else "."))
        except ValueError:
            raise ValueError(f"the box has {text[:40]!r} where a number belongs") from None

    def _labels(self, cells: list[str], count: int) -> list[str]:
        if self.columns.label is None:
            self.unlabelled += 1
            for number, cell in enumerate(cells):
                if len(self.spare[number]) <= _MOST_CLASSES:
                    self.spare[number].add(cell)
            return [ONE_CLASS] * count
        cell = cells[self.columns.label]
        if self.columns.cell is None or not cell.startswith(("[", "{")):
            return [self._name(cell)] * count
        listed = _parsed(cell)
        return self._names(self._attribute(listed) if isinstance(listed, dict) else listed, count)

    def _attribute(self, attributes: dict[str, Any]) -> Any:
        """The class among the attributes that VIA gives a region."""
        if self.columns.label_key:
            return attributes[self.columns.label_key]
        if len(attributes) > 1:
            header = self.columns.header[self.columns.label or 0]
            raise ConfigError(
                f"{self.document.path}: set {option('label_column')} to {header}.NAME, where NAME "
                f"is the attribute with the classes. A box has {some(attributes)}."
            )
        return next(iter(attributes.values()), ONE_CLASS)

    def _name(self, value: Any) -> str:
        name = class_name(value)
        if re.fullmatch(r"\d+\.0", name):  # as pandas writes a column with gaps
            name = name[:-2]
        return self.names.get(int(name), name) if self.names and name.isdecimal() else name

    def _names(self, listed: Any, count: int) -> list[str]:
        if not isinstance(listed, list):
            return [self._name(listed)] * count
        if len(listed) != count:
            raise ValueError(f"{count} boxes have {len(listed)} classes")
        return list(map(self._name, listed))

    def _in_cell(self, value: Any) -> Iterator[Object]:
        """Their labels are empty unless the cell has them."""
        if isinstance(value, dict):
            yield from self._in_mapping(value)
        elif value and not isinstance(value[0], list | tuple | dict):
            yield Object("", four(value))
        else:
            for each in value:
                yield from self._in_cell(each)

    def _in_mapping(self, entry: dict[str, Any]) -> Iterator[Object]:
        if label_studio.is_region(entry):
            self.is_label_studios = True
            self.document.layout, self.document.is_relative = "xyxy", True
            yield from filter(None, [label_studio.object_of(entry)])
            return
        keys, values = by_header(list(entry)), list(entry.values())
        is_via = entry.get("name") == "rect"
        if keys.numbers:
            self.document.layout = "xywh" if is_via else keys.layout
            boxes: Sequence[Four] = [four([values[n] for n in keys.numbers])]
        elif keys.cell is not None:  # Hugging Face's `objects`, which are COCO's by custom
            self.document.layout = "xywh"
            boxes = [each.box for each in self._in_cell(values[keys.cell])]
        elif entry:
            raise ValueError("the cell holds no box")
        else:
            return
        label = entry.get("categories") if keys.label is None else values[keys.label]
        labels = [""] * len(boxes) if label is None or is_via else self._names(label, len(boxes))
        crowds = False if keys.crowd is None else values[keys.crowd]
        crowds = crowds if isinstance(crowds, list) else [crowds] * len(boxes)
        yield from (Object(n, b, is_true(c)) for n, b, c in zip(labels, boxes, crowds, strict=True))

    def refuse_unread_labels(self) -> None:
        """A column such as `species` must not be passed over, making all boxes one class."""
        columns, options = self.columns, self.options
        if options.label_columns:
            return
        used = {columns.image, columns.cell, *columns.numbers}
        stated = (options.group_column, options.split_column)
        likely = [
            header
            for number, header in enumerate(columns.header)
            if number not in used and header not in stated
            if 1 < len(self.spare[number]) < min(self.unlabelled, _MOST_CLASSES)
            if any(map(str.isalpha, "".join(self.spare[number])))
            if not (_NO_LABELS.match(header) or names_splits(header) or group_kind(header))
        ]
        if likely:
            raise ConfigError(
                f"{self.document.path} has no column headed `label`. Set {option('label_column')} "
                f"to the one with the boxes' classes, such as {some(likely)}, or to none."
            )


def _parsed(cell: str) -> Any:
    """JSON, what Python or numpy prints, or bare numbers."""
    if re.fullmatch(r"[\[(]?[\d\s.,;eE+-]+[\])]?", cell):
        return re.findall(r"[^\s,;\[\]()]+", cell)
    try:
        return json.loads(cell)
    except ValueError:
        try:
            return ast.literal_eval(cell)
        except (ValueError, SyntaxError):
            raise ValueError(f"{cell[:40]!r} is no list of boxes") from None
