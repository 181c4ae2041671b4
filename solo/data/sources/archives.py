"""Images inside tar and zip files, read by position so that any order and any resume work."""

import os
import struct
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from solo.data.decode.decoder import UnreadableImage
from solo.data.sources import index_cache
from solo.data.sources.base import Source
from solo.data.sources.folders import is_image, is_litter
from solo.data.sources.labels import is_missing
from solo.data.sources.naming import Folder, folders_of, organise, shared_depth
from solo.data.sources.options import DEFAULTS, ReadOptions
from solo.data.sources.splits import are_splits, put_in_split, role
from solo.data.sources.text import Names, composed, words
from solo.errors import DataError

Member = tuple[Any, ...]  # its name, and then where to find it
_PART_WORDS = {"part", "shard", "batch", "chunk", "images", "data"}


class TarImages(Source):
    """`places` is (N, 2): each image's offset and size."""

    labelled_by_folders = False  # and not by WebDataset's `.cls` files

    def __init__(
        self, path: str, names: Sequence[str], places: Any, classes: Sequence[str]
    ) -> None:
        self.path = path
        self.names = Names(names)
        self.places = np.asarray(places, np.int64)
        self.label_by(classes)

    def stored(self, index: int) -> bytes:
        return self._read(index, *self.places[index, :2].tolist())

    def _read(self, index: int, offset: int, size: int) -> bytes:
        try:
            with open(self.path, "rb", buffering=0) as file:
                file.seek(offset)
                return file.read(size)
        except OSError as error:
            raise UnreadableImage(self.name(index), str(error.strerror).lower()) from error

    def name(self, index: int) -> str:
        return f"{self.path}/{self.names[index]}"

    def _identity(self, rootless: bool = False) -> bytes:
        return self.names.text


class ZipImages(TarImages):
    """`places` is (N, 5): the header's offset, the stored and the full size, deflated, checksum."""

    def stored(self, index: int) -> bytes:
        offset, size, full_size, deflated, checksum = self.places[index].tolist()
        try:
            lengths = struct.unpack("<26xHH", self._read(index, offset, 30))
            content = self._read(index, offset + 30 + sum(lengths), size)
            if deflated:
                content = zlib.decompressobj(-15).decompress(content, min(full_size, 1 << 31) + 1)
        except (struct.error, zlib.error):
            content = b""
        if zlib.crc32(content) != checksum:
            raise UnreadableImage(self.name(index), "its checksum is wrong")
        return content


def _wanted(name: str) -> bool:
    return not any(map(is_litter, name.split("/")))


def _sample_key(name: str) -> str:
    """In the WebDataset convention, the files of a sample agree up to their name's first dot."""
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]


def read_tar(path: str, options: ReadOptions = DEFAULTS) -> Source:
    index = index_cache.index_of(path)
    images: list[Member] = [f for f in index["files"] if is_image(f[0]) and _wanted(f[0])]
    images.sort(key=lambda member: composed(member[0]))
    names = [member[0] for member in images]
    labels = {
        _sample_key(name): "" if text == "-1" or is_missing(text) else text
        for name, text in index["labels"].items()
        if _wanted(name)
    }
    classes = [labels.get(_sample_key(name), "") for name in names]
    source = TarImages(path, names, [member[1:] for member in images], classes)
    return source if labels else _organised(source)


def read_zip(path: str, options: ReadOptions = DEFAULTS) -> Source:
    try:
        with zipfile.ZipFile(path) as archive:
            named = [(info.filename.replace("\\", "/"), info) for info in archive.infolist()]
    except (OSError, zipfile.BadZipFile) as error:
        raise DataError(f"Cannot read {path}: {error}.") from error
    named = sorted(
        (n for n in named if is_image(n[0]) and _wanted(n[0])), key=lambda n: composed(n[0])
    )
    if any(i.flag_bits & 1 or i.compress_type not in (0, zipfile.ZIP_DEFLATED) for _, i in named):
        raise DataError(f"{path} is encrypted or unusually compressed. Unpack it first.")
    names = [name for name, _ in named]
    places = [
        (i.header_offset, i.compress_size, i.file_size, i.compress_type, i.CRC) for _, i in named
    ]
    return _organised(ZipImages(path, names, places, [""] * len(names)))


def _organised(archive: TarImages) -> Source:
    """As a folder, below any folders that hold everything, such as the one that was zipped."""
    archive.labelled_by_folders = True
    return organise(archive, archive.names, archive.path, len(_wrapper(archive)))


def _wrapper(archive: TarImages) -> Folder:
    folders = folders_of(archive.names)[1]
    return folders[0][: shared_depth(folders)] if folders else ()


def label_together(parts: Sequence[Source]) -> None:
    """Label shards as the one folder that they were cut from.

    By itself, a shard that holds only `cat/` looks like a folder that was zipped.
    """
    shards = [part for part in parts if isinstance(part, TarImages) and part.labelled_by_folders]
    if len(shards) < 2:
        return
    wrappers = [_wrapper(shard) for shard in shards]
    depth = min(map(len, wrappers))
    shallowest = [s for s, wrapper in zip(shards, wrappers, strict=True) if len(wrapper) == depth]
    known = {name for shard in shallowest for name in shard.classes}
    if not known and depth and _are_classes([wrapper[depth - 1] for wrapper in wrappers], shards):
        depth -= 1
    level = shared_depth(wrappers)
    tops = [wrapper[level] if len(wrapper) > level else "" for wrapper in wrappers]
    in_splits = are_splits(tops) or any(shard.splits for shard in shards)
    for shard, wrapper, top in zip(shards, wrappers, tops, strict=True):
        if in_splits and role(top) and not shard.splits:
            put_in_split(shard, top)
            skip = max(depth, level + 1)
        else:
            skip = depth
        if len(wrapper) > skip and known.isdisjoint(shard.classes):
            shard.label_by([wrapper[skip]] * len(shard))


def _are_classes(folders: list[str], shards: Sequence[TarImages]) -> bool:
    """`part-1/` in `part-1.tar` is no class."""
    stems = [os.path.splitext(os.path.basename(shard.path))[0] for shard in shards]
    spellings = {tuple(words(folder)) for folder in folders}
    numbered = len(spellings) == 1 and (folders == stems or bool(_PART_WORDS & set(*spellings)))
    return len(set(folders)) > 1 and not numbered
