"""A user's torch Dataset as a source."""

import hashlib
import os
from typing import Any

import numpy as np
import torch
from PIL import Image

from solo.batch import NO_LABEL
from solo.data.decode import formats
from solo.data.decode.decoder import UnreadableImage, read_file
from solo.data.decode.formats import Samples
from solo.data.sources.base import Source
from solo.errors import DataError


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
