"""Images inside tar and zip files, read by position so that any order and any resume work."""

import os
import posixpath
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from solo.data.decode.decoder import UnreadableImage
from solo.data.sources.base import Names, Source, composed
from solo.data.sources.folders import is_image, is_litter, top_folders
from solo.errors import DataError

Member = tuple[Any, ...]  # its name, and then where to find it


class TarImages(Source):
    """`places` is (N, 2): each image's offset and size."""

    def __init__(
        self, path: str, names: Sequence[str], places: Any, classes: Sequence[str]
    ) -> None:
        self.path, self.names, self.places = path, Names(names), np.asarray(places, np.int64)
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

    def _identity(self) -> bytes:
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


def _folder_classes(names: Sequence[str]) -> list[str]:
    """As in a folder, below any folders that hold everything, such as the one that was zipped."""
    folders = [name.lstrip("/").rpartition("/")[0] for name in names]
    shared = len(posixpath.commonpath(folders)) if folders else 0
    return top_folders([name.lstrip("/")[shared:].lstrip("/") for name in names])


def _sample_key(name: str) -> str:
    """In the WebDataset convention, the files of a sample agree up to their name's first dot."""
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]


def read_tar(path: str) -> TarImages:
    images: list[Member] = []
    labels: dict[str, str] = {}
    try:
        with tarfile.open(path, "r:") as archive:
            for member in archive:
                name = member.name.removeprefix("./")
                if member.isfile() and _wanted(name):
                    if is_image(name):
                        images.append((name, member.offset_data, member.size))
                    elif name.endswith(".cls") and (file := archive.extractfile(member)):
                        labels[_sample_key(name)] = file.read(1000).decode(errors="replace").strip()
            if os.path.getsize(path) < archive.offset + 512:
                raise tarfile.ReadError("it ends early")
    except (OSError, tarfile.TarError) as error:
        raise DataError(
            f"Cannot read {path} ({error}). A tar file must be whole and not compressed, so that "
            "its images can be read in any order."
        ) from error
    images.sort(key=lambda member: composed(member[0]))
    names = [member[0] for member in images]
    classes = [labels.get(_sample_key(n), "") for n in names] if labels else _folder_classes(names)
    return TarImages(path, names, [member[1:] for member in images], classes)


def read_zip(path: str) -> ZipImages:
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
    return ZipImages(path, names, places, _folder_classes(names))
