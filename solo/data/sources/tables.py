"""Images in HDF5 and Parquet files."""

import json
import os
import threading
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from solo.batch import NO_LABEL
from solo.data.decode.decoder import UnreadableImage, read_file
from solo.data.infer.columns import named_column
from solo.data.sources import arrays, labels, lists
from solo.data.sources.base import Names, Source
from solo.data.sources.folders import top_folders
from solo.data.sources.options import DEFAULTS, ReadOptions
from solo.data.sources.splits import are_splits
from solo.data.sources.table_files import Row
from solo.data.sources.text import Coded
from solo.errors import DataError, extra

_LABEL_COLUMNS = ("label", "labels", "fine_label", "target", "class")
_IMAGE_TYPES = ("struct<bytes", "binary", "large_binary")


def read_h5(path: str, options: ReadOptions = DEFAULTS) -> Source:
    return arrays.read_h5_stacks(path, options) or H5Images(path)


class H5Images(Source):
    """solo-learn's layout: a group for each class, holding each image file as an array of bytes."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._opened: dict[int, Any] = {}
        with self._open() as file:
            names = [
                f"{group}/{name}" if hasattr(item, "keys") else group
                for group, item in sorted(file.items())
                for name in (sorted(item) if hasattr(item, "keys") else [""])
            ]
        self.names = Names(names)
        self.label_by(top_folders(names))

    def _open(self) -> Any:
        h5py = extra("h5py", "hdf5", f"The HDF5 file {self.path}")
        try:
            return h5py.File(self.path, "r", locking=False)
        except OSError as error:
            raise DataError(f"Cannot read {self.path}: {error}.") from error

    def stored(self, index: int) -> bytes:
        if os.getpid() not in self._opened:  # a handle must not be used across a fork
            self._opened[os.getpid()] = self._open()
        try:
            return np.asarray(self._opened[os.getpid()][self.names[index]]).tobytes()
        except (OSError, KeyError, TypeError) as error:
            raise UnreadableImage(self.name(index), str(error)) from error

    def name(self, index: int) -> str:
        return f"{self.path}/{self.names[index]}"

    def _identity(self, rootless: bool = False) -> bytes:
        return self.names.text

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": {}}


def _open_parquet(path: str) -> Any:
    return extra("pyarrow.parquet", "parquet", f"The file {path}").ParquetFile(path)


def read_parquet(path: str, options: ReadOptions = DEFAULTS) -> Source | None:
    """A file that holds images, or a table of their paths. None for one of embeddings."""
    try:
        with _open_parquet(path) as file:
            schema = file.schema_arrow
        if any(str(field.type).startswith(_IMAGE_TYPES) for field in schema):
            return ParquetImages(path, options)
        if b"solo" in (schema.metadata or {}):
            return None
        layout = lists.find_layout({"": list(islice(_parquet_rows(path), 200))}, path, options)
        return lists.from_rows(_parquet_rows(path), layout, path, options)
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot read {path}: {error}") from error


def _parquet_rows(path: str) -> Iterator[Row]:
    with _open_parquet(path) as file:
        yield 0, file.schema_arrow.names
        rows = (row for batch in file.iter_batches(10_000) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield number, [labels.as_text(value) for value in row.values()]


class ParquetImages(Source):
    """As Hugging Face stores images: a column of (bytes, path), and perhaps a `label`.

    It is quick only when read in order, so training takes it through `solo pack`.
    """

    shuffles = False

    def __init__(self, path: str, options: ReadOptions = DEFAULTS) -> None:
        self.path = path
        self._cache = threading.local()
        with self._open() as file:
            schema = file.schema_arrow
            sizes = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
            self.starts = np.cumsum([0, *sizes])
            images = [field.name for field in schema if str(field.type).startswith(_IMAGE_TYPES)]
            if not images:
                raise DataError(f"{path} has no column of images, only {', '.join(schema.names)}.")
            self.column = "image" if "image" in images else images[0]
            if options.path_column:
                self.column = self._named(images, options.path_column, "path_column", options)
            self.label_by([""] * self.starts[-1])
            self._annotate(file, options)

    def _named(self, names: list[str], wanted: str, setting: str, options: ReadOptions) -> Any:
        optional = options.for_validation and setting == "path_column"
        return named_column(names, wanted, setting, self.path, optional)

    def _annotate(self, file: Any, options: ReadOptions) -> None:
        names = file.schema_arrow.names
        about = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        features = about.get("info", {}).get("features", {})

        def cells(column: str) -> Names:
            """Hugging Face stores a class as its position in a list of names."""
            classes = dict(enumerate(features.get(column, {}).get("names", ())))
            values = file.read([column])[0].to_pylist()
            if classes:
                values = [None if value == NO_LABEL else classes.get(value) for value in values]
            return Names(map(labels.as_text, values))

        asked = [self._named(names, n, "label_column", options) for n in options.label_columns]
        chosen = [*filter(None, asked)] or [name for name in _LABEL_COLUMNS if name in names][:1]
        if chosen:
            columns = {name: cells(name) for name in chosen}
            is_named = "names" in features.get(chosen[0], {}) and options.label_type == "auto"
            stated = replace(options, label_type="classes", missing_labels="empty")
            labels.label_from_text(self, columns, stated if is_named else options, self.path)
        if options.group_column:
            group = self._named(names, options.group_column, "group_column", options)
            self.groups = labels.group_ids(cells(group)) if group else None
        if "split" in names and are_splits(cells("split")):
            self.splits = Coded.of(cells("split"))

    def _open(self) -> Any:
        return _open_parquet(self.path)

    def stored(self, index: int) -> bytes:
        group = int(np.searchsorted(self.starts, index, side="right")) - 1
        if getattr(self._cache, "group", None) != group:
            with self._open() as file:
                self._cache.cells = file.read_row_group(group, [self.column])[0]
            self._cache.group = group
        cell = self._cache.cells[int(index - self.starts[group])].as_py()
        if index + 1 == self.starts[group + 1]:
            vars(self._cache).clear()
        if isinstance(cell, dict) and not cell["bytes"] and cell.get("path"):
            return read_file(os.path.join(os.path.dirname(self.path), cell["path"]))
        return (cell["bytes"] if isinstance(cell, dict) else cell) or b""

    def name(self, index: int) -> str:
        return f"{self.path}/{index}"
