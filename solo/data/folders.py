"""Folders of image files: flat, nested, or one subfolder for each class."""

import os
from collections.abc import Iterator

import numpy as np

from solo.batch import NO_LABEL
from solo.data.decode import Picture, from_file
from solo.data.sources import Names, Source
from solo.errors import DataError

EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".pgm", ".bmp", ".tif", ".tiff", ".webp", ".gif")


class FolderSource(Source):
    """Every image below `root`, in the order of their paths.

    An image's class is the subfolder of `root` that it lies in. One directly in `root` has none.
    """

    def __init__(self, root: str, key: str) -> None:
        if not os.path.isdir(root):
            raise DataError(f"{key}: there is no folder {root}.")
        self.root = root
        paths = sorted(_walk(root, "", ()))
        if not paths:
            raise DataError(f"{key}: {root} holds no images ({' '.join(EXTENSIONS)}).")
        self.paths = Names(paths)
        folders = [path.partition("/")[0] if "/" in path else "" for path in paths]
        self.classes = sorted(set(folders) - {""})
        numbers = {name: number for number, name in enumerate(self.classes)}
        self.labels = np.array([numbers.get(name, NO_LABEL) for name in folders], np.int32)

    def open(self, index: int) -> Picture:
        return from_file(self.name(index))

    def name(self, index: int) -> str:
        return f"{self.root}/{self.paths[index]}"

    def _identity(self) -> bytes:
        return self.paths.text


def _walk(folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # a link back to a folder that we are in
        return
    try:
        with os.scandir(folder) as listing:
            entries = [e for e in listing if not e.name.startswith(".") and e.name != "__MACOSX"]
    except OSError as error:
        raise DataError(f"Cannot list the folder {folder}: {error.strerror}.") from error
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
        elif entry.name.lower().endswith(EXTENSIONS):
            yield prefix + entry.name
