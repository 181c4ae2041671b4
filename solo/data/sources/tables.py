"""Images in HDF5 and Parquet files."""

import json
import os
import threading
from typing import Any

import numpy as np

from solo.batch import NO_LABEL
from solo.data.decode.decoder import UnreadableImage, read_file
from solo.data.sources.base import Names, Source
from solo.data.sources.folders import top_folders
from solo.errors import DataError, extra


class H5Images(Source):
    """solo-learn's layout: a group for each class, holding each image file as an array of bytes."""

    def __init__(self, path: str) -> None:
        self.path, self._opened = path, dict[int, Any]()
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

    def _identity(self) -> bytes:
        return self.names.text

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": {}}


class ParquetImages(Source):
    """As Hugging Face stores images: a column of (bytes, path), and perhaps a `label`.

    It is quick only when read in order, so training takes it through `solo pack`.
    """

    def __init__(self, path: str) -> None:
        self.path, self._cache = path, threading.local()
        try:
            with self._open() as file:
                schema, groups = file.schema_arrow, range(file.num_row_groups)
                self.starts = np.cumsum([0, *(file.metadata.row_group(g).num_rows for g in groups)])
                label = next(
                    (n for n in ("label", "labels", "fine_label") if n in schema.names), None
                )
                values = file.read([label])[0].to_pylist() if label else [None] * self.starts[-1]
        except (OSError, ValueError) as error:
            raise DataError(f"Cannot read {path}: {error}") from error
        images = [
            f.name
            for f in schema
            if str(f.type).startswith(("struct<bytes", "binary", "large_bin"))
        ]
        if not images:
            raise DataError(f"{path} has no column of images, only {', '.join(schema.names)}.")
        self.column = "image" if "image" in images else images[0]
        info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        names = dict(enumerate(info.get("features", {}).get(label, {}).get("names", ())))
        self.label_by(["" if v in (None, NO_LABEL) else str(names.get(v, v)) for v in values])

    def _open(self) -> Any:
        return extra("pyarrow.parquet", "parquet", f"The file {self.path}").ParquetFile(self.path)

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
