"""Images in HDF5 files, in Parquet files and in a user's torch Dataset."""

import hashlib
import json
import os
import threading
from typing import Any

import numpy as np
import torch
from PIL import Image

from solo.batch import NO_LABEL
from solo.data import formats
from solo.data.decode import UnreadableImage, read_file
from solo.data.folders import top_folders
from solo.data.formats import Samples
from solo.data.sources import Names, Source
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
                self._cache.cells, self._cache.group = (
                    file.read_row_group(group, [self.column])[0],
                    group,
                )
        cell = self._cache.cells[int(index - self.starts[group])].as_py()
        if index + 1 == self.starts[group + 1]:
            vars(self._cache).clear()
        if isinstance(cell, dict) and not cell["bytes"] and cell.get("path"):
            return read_file(os.path.join(os.path.dirname(self.path), cell["path"]))
        return (cell["bytes"] if isinstance(cell, dict) else cell) or b""

    def name(self, index: int) -> str:
        return f"{self.path}/{index}"


class TorchImages(Source):
    """A Dataset of images, `(image, label)` pairs or dicts with `image` and `label`.

    An image is a Pillow image, an H×W×C array, a C×H×W tensor, a file's bytes or its path. The
    Dataset must give the same image each time: solo does the augmenting.
    """

    def __init__(self, dataset: Any) -> None:
        if not hasattr(dataset, "__len__") or isinstance(dataset, torch.utils.data.IterableDataset):
            raise DataError("The dataset needs a length and indexing, to be shuffled and resumed.")
        self.dataset, size = dataset, len(dataset)
        targets: Any = getattr(dataset, "targets", None)
        if not size or self._item(0)[1] is None:
            targets = [None] * size
        elif targets is None or len(targets) != size or getattr(dataset, "target_transform", None):
            targets = [self._item(index)[1] for index in range(size)]
        values = [t.item() if hasattr(t, "item") and np.ndim(t) == 0 else t for t in targets]
        if not all(isinstance(value, int | str | None) for value in values):  # boxes, masks, ...
            values = [None] * size
        names = dict(enumerate(getattr(dataset, "classes", ())))
        self.label_by(["" if v in (None, NO_LABEL) else str(names.get(v, v)) for v in values])
        if size and self._identity() != self._identity():
            raise DataError(
                "The dataset gave two different images for one index. Take its random transform "
                "away: solo does the augmenting."
            )

    def _item(self, index: int) -> tuple[Any, Any]:
        item = self.dataset[index]
        if isinstance(item, dict):
            return item.get("image", item.get("img")), item.get("label")
        image, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
        return image, label

    def stored(self, index: int) -> bytes | Samples:
        try:
            image, _ = self._item(int(index))
            if isinstance(image, Image.Image):
                return formats.from_pillow(image)
        except OSError as error:
            raise UnreadableImage(self.name(index), str(error)) from error
        if isinstance(image, str | os.PathLike | bytes):
            return image if isinstance(image, bytes) else read_file(os.fspath(image))
        if isinstance(image, torch.Tensor):
            image = image.numpy(force=True)
        if not isinstance(image, np.ndarray) or image.ndim not in (2, 3):
            raise DataError(f"{self.name(index)} gives a {type(image).__name__}, not one image.")
        array = np.moveaxis(image, 0, 2) if formats.bands_first(image.shape) else image
        return Samples(formats.standard(array), False, f"array {array.dtype.name}")

    def name(self, index: int) -> str:
        return f"{type(self.dataset).__name__}[{index}]"

    def _identity(self) -> bytes:
        digest = hashlib.sha256()
        for index in np.unique(np.linspace(0, len(self) - 1, 8).astype(int)):
            try:
                image = self.stored(index)
            except UnreadableImage:
                continue
            digest.update(image if isinstance(image, bytes) else image.pixels.tobytes())
        return digest.digest()
