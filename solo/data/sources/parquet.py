"""Parquet files: images as Hugging Face stores them, or a table of their paths."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from solo import storage
from solo.config.blocks.data import LabelType
from solo.data.boxes.columns import by_header, find_box_columns
from solo.data.boxes.documents import Document
from solo.data.boxes.tables import read_table, with_stated
from solo.data.infer.columns import (
    asked_label_columns,
    extra_headers,
    group_kind,
    named_column,
    names_splits,
    only_masks,
)
from solo.data.infer.description import Part
from solo.data.infer.listing import has_word
from solo.data.infer.looks import Looks
from solo.data.infer.patterns import NO_MASKS
from solo.data.infer.words import IMAGE_WORDS, MASK_FILE_WORDS
from solo.data.sources import lists
from solo.data.sources.base import Source
from solo.data.sources.columns import annotate, column_part
from solo.data.sources.finder import Finder
from solo.data.sources.options import DEFAULTS, ReadOptions
from solo.data.sources.parquet_images import ParquetImages, cells_of, file_names, opened
from solo.data.sources.table_files import TABLE_PAGE, Row, as_text
from solo.data.sources.targets import ABSENT, Masks
from solo.data.sources.text import Names

_LABEL_COLUMNS = ("label", "labels", "fine_label", "target", "class", "category")
_IMAGE_TYPES = ("struct<bytes", "binary", "large_binary")
_ROWS_TRIED = 8  # at the start, which takes only one group of rows to read


def read_parquet(path: str, options: ReadOptions = DEFAULTS) -> Source | None:
    """A file that holds images, or a table of their paths. None for one of embeddings."""
    with storage.reading(path, ValueError):
        file = storage.Pinned.of(path)
        with opened(file) as parquet:
            schema = parquet.schema_arrow
        if any(map(_holds_images, schema)):
            return _read_images(file, schema, options)
        if b"solo" in (schema.metadata or {}):
            return None
        samples = {"": list(islice(_parquet_rows(file), 200))}
        options = lists.for_boxes(samples, options)
        layout = lists.find_layout(samples, path, options)
        return lists.from_rows(_parquet_rows(file), layout, path, options)


def read_boxes(path: str, options: ReadOptions) -> Document | None:
    """Those in a table of paths. A file that holds images has its boxes read with them."""
    with storage.reading(path, ValueError):
        file = storage.Pinned.of(path)
        with opened(file) as parquet:
            schema = parquet.schema_arrow
        if any(map(_holds_images, schema)) or b"solo" in (schema.metadata or {}):
            return None
        columns = find_box_columns({"": list(islice(_parquet_rows(file), 200))})
        if not columns:
            return None
        return read_table(_parquet_rows(file), with_stated(columns, options, path), path, options)


def _may_have_boxes(schema: Any) -> bool:
    """Judged by the columns' names and types alone. A column `objects` may also list labels."""
    found = by_header(schema.names)
    if found.cell is None:
        return bool(found.numbers)
    return "box" in str(schema.field(found.cell)).lower()


def _own_boxes(images: ParquetImages, schema: Any, options: ReadOptions) -> Document | None:
    """From a column such as Hugging Face's `objects`."""
    plain = [field.name for field in schema if not _holds_images(field)]
    found = by_header(plain)
    if found.cell is None and not found.numbers:
        return None
    used = [*found.numbers, found.cell, found.label, found.crowd, *(found.size or ())]
    header = [plain[n] for n in used if n is not None]
    header += [name for name in options.label_columns if name in plain and name not in header]
    columns = [map(as_text, cells_of(images.file, name)) for name in header]
    cells = zip(*columns, map(images.name, range(len(images))), strict=True)
    stated = replace(options, path_column=None)
    layout = with_stated(replace(by_header(header), image=len(header)), stated, images.path)
    features = _features(schema)
    feature = features.get(header[layout.cell or 0])
    while isinstance(feature, list) or (isinstance(feature, dict) and "feature" in feature):
        feature = feature[0] if isinstance(feature, list) else feature["feature"]
    inner = [*feature.values()] if isinstance(feature, dict) else []
    inner += [] if layout.label is None else [features.get(header[layout.label])]
    names = next(filter(None, map(_class_names, inner)), {})
    layout = replace(layout, header=[*header, "image"])
    return read_table(enumerate(map(list, cells), 1), layout, images.path, options, names)


def _features(schema: Any) -> dict[str, Any]:
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return dict(about.get("info", {}).get("features", {}))


def _parquet_rows(file: storage.Pinned) -> Iterator[Row]:
    with opened(file, TABLE_PAGE) as parquet:
        yield 0, parquet.schema_arrow.names
        batches = parquet.iter_batches(10_000, use_threads=False)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield number, [as_text(value) for value in row.values()]


def _holds_images(field: Any) -> bool:
    return str(field.type).startswith(_IMAGE_TYPES)


def _read_images(file: storage.Pinned, schema: Any, options: ReadOptions) -> Source:
    path = file.path
    columns = [field.name for field in schema if _holds_images(field)]
    pictures = {column: ParquetImages(file, column) for column in columns}
    images = pictures.pop(_image_column(pictures, options, path))
    images.describe(images=column_part(images.column, "path_column"))
    mask_column = _mask_column(pictures, options, path)
    if mask_column:
        names = list(file_names(file, mask_column))
        pictures[mask_column].file_names = Names(name or "" for name in names)
        known = [name is not None for name in names]
        positions = np.where(known, np.arange(len(images)), ABSENT)
        images.targets = Masks.at(pictures[mask_column], positions)
        keys = {"masks": options.masks or mask_column}
        images.describe(masks=Part("column", f"the column {mask_column}", keys))
    if options.reads_boxes and (document := _own_boxes(images, schema, options)):
        images.document = document
        options = replace(options, label_type="none", label_column=None)
    elif _may_have_boxes(schema):
        images.describe(boxes=Part("column", "their own columns"))
    _annotate(images, schema, options, mask_column)
    return images


def _image_column(pictures: dict[str, ParquetImages], options: ReadOptions, path: str) -> str:
    names = list(pictures)
    if stated := options.path_column:
        name = named_column(names, stated, "path_column", path, options.for_validation)
        if name:
            return name
    if "image" not in names and len(names) > 1:
        names.sort(key=lambda name: _are_masks(pictures[name]))
    return min(
        names,
        key=lambda n: (n != "image", has_word(n, MASK_FILE_WORDS), not has_word(n, IMAGE_WORDS)),
    )


def _are_masks(pictures: ParquetImages) -> bool:
    first = np.arange(min(len(pictures), _ROWS_TRIED))
    return has_word(pictures.column, MASK_FILE_WORDS) or Looks(pictures).are_flat(first)


def _mask_column(others: dict[str, ParquetImages], options: ReadOptions, path: str) -> str | None:
    """One of the `others` that hold pictures."""
    if options.masks:
        if options.masks.lower() == NO_MASKS:
            return None
        return named_column(list(others), options.masks, "masks", path, options.for_validation)
    if asked := [name for name in options.label_columns if name in others]:
        return asked[0]
    return only_masks([name for name, column in others.items() if _are_masks(column)], path)


def _annotate(images: ParquetImages, schema: Any, options: ReadOptions, masks: str | None) -> None:
    """From the columns that are stated or have the usual names. Others often hold captions."""
    plain = [field.name for field in schema if not _holds_images(field)]
    features = _features(schema)
    classes = {name: _class_names(features.get(name)) for name in plain}

    asked = replace(options, label_column=[name for name in options.label_columns if name != masks])
    extras = extra_headers(
        plain, options.extra_columns, images.path, options.for_validation
    ).values()
    free = [name for name in plain if name not in extras or name.lower() in ("label", "labels")]
    named = [name for name in free if classes[name] and name != options.group_column]
    usual = [n for word in _LABEL_COLUMNS for n in free if n.lower() == word]
    usual = [name for name in usual if name in named or not masks]
    chosen = asked_label_columns(plain, asked, images.path) or usual[:1]
    chosen = chosen or (named if len(named) == 1 and not masks else [])
    group = options.group_header
    group = group and named_column(plain, group, "group_column", images.path)
    columns = {}
    for name in plain:
        if (
            name in (*chosen, *extras, group, options.split_column)
            or names_splits(name)
            or group_kind(name)
        ):
            cells = cells_of(images.file, name)
            columns[name] = Names(as_text(_named(cell, classes[name])) for cell in cells)
    options = replace(options, label_column=chosen)
    if not chosen:
        options = replace(options, label_type="none")
    elif len(chosen) == 1 and classes[chosen[0]] and options.label_type in ("auto", "classes"):
        are_sets = "list" in str(schema.field(chosen[0]).type) and options.label_type == "auto"
        label_type: LabelType = "multilabel" if are_sets else "classes"
        options = replace(options, label_type=label_type, missing_labels="empty")
        options = replace(options, empty_labels="unknown")  # an image without any has `[]`
    annotate(images, columns, options, images.path, Finder(os.path.dirname(images.path)))


def _class_names(feature: Any) -> dict[int, str]:
    """Hugging Face stores a class as its position in a list of names, and so each of several."""
    if isinstance(feature, list) and feature:
        feature = feature[0]
    if not isinstance(feature, dict):
        return {}
    return dict(enumerate(feature.get("names", ()))) or _class_names(feature.get("feature"))


def _named(cell: Any, classes: dict[int, str]) -> Any:
    if not classes:
        return cell
    if isinstance(cell, list):
        return [classes[number] for number in cell if number in classes]
    return classes.get(cell)
