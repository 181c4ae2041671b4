"""Images inside tar and zip files, read by position so that any order and any resume work."""

import contextlib
import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from solo import storage
from solo.data.decode.decoder import UnreadableImage
from solo.data.infer.cells import AmbiguousLabels
from solo.data.infer.description import Description, Part
from solo.data.infer.folders import CLASS_FOLDERS, SPLIT_FOLDERS
from solo.data.infer.id_lists import is_split_list, split_by_lists
from solo.data.infer.listing import Folder, Listing, shared_depth
from solo.data.infer.masks import find_masks
from solo.data.infer.samples import sample_files, sample_key
from solo.data.sources import index_cache, labels
from solo.data.sources.base import Chain, Source
from solo.data.sources.blocks import Blocks
from solo.data.sources.folders import is_image, is_junk
from solo.data.sources.from_paths import organise, with_masks
from solo.data.sources.options import DEFAULTS, ReadOptions
from solo.data.sources.splits import are_splits, put_in_split, role
from solo.data.sources.text import Coded, Names, composed, words
from solo.errors import DataError

Member = tuple[Any, ...]  # its name, and then where to find it
CLS_FILES = Part("files", "the .cls files")
_USUAL_ZIP_HEADER = 1024  # bytes at most; a longer one costs another request
_PART_WORDS = {"part", "shard", "batch", "chunk", "images", "data"}


class TarImages(Source):
    """`places` is (N, 2): each image's offset and size.

    A tar in a bucket has a third column: the checksum of each image's `tar_index.piece`.
    """

    labelled_by_folders = False  # and not by WebDataset's `.cls` files
    may_be_cached_whole = False  # since it was indexed

    def __init__(self, path: str, names: Sequence[str], places: Any) -> None:
        with storage.reading(path):
            self.file = storage.Pinned.of(path)
        self.path = self.file.path
        self.remote_bytes = self.file.remote_bytes
        self.names = Names(names)
        self.places = np.asarray(places, np.int64) if len(names) else np.zeros((0, 2), np.int64)
        self.label_by([""] * len(names))
        offsets = self.places[:, 0]
        is_sorted = (offsets[1:] >= offsets[:-1]).all()
        order = None if is_sorted else np.argsort(offsets, kind="stable")
        self._blocks = Blocks.even(len(names), order)

    def stored(self, index: int) -> bytes:
        return self._read(index, *self.places[index, :2].tolist())

    def _read(self, index: int, offset: int, size: int) -> bytes:
        try:
            return self.file.read((offset, size), self._around(index) if self.remote_bytes else [])
        except OSError as error:
            raise UnreadableImage(self.name(index), str(error.strerror).lower()) from error

    def name(self, index: int) -> str:
        return f"{self.path}/{self.names[index]}"

    def blocks(self) -> Blocks:
        return self._blocks

    def fetch(self, index: int, with_block: bool) -> None:
        if not self.remote_bytes:
            return
        if not (self.may_be_cached_whole and storage.is_cached(self.file, (0, self.remote_bytes))):
            self.file.fetch(self._block_span(index) if with_block else self._span(index))

    def _around(self, index: int) -> list[storage.Span]:
        """The ranges with which an image may have come into the cache."""
        whole = [(0, self.remote_bytes)] if self.may_be_cached_whole else []
        return [*whole, self._block_span(index), self._span(index)]

    def _span(self, index: int) -> storage.Span:
        """All that it takes to read an image."""
        offset, size = self.places[index, :2].tolist()
        return offset, size

    def _block_span(self, index: int) -> storage.Span:
        blocks = self._blocks
        [number] = blocks.of(np.array([index]))
        first, last = blocks.images(blocks.starts[number : number + 2] - [0, 1])
        start = self._span(first)[0]
        return start, sum(self._span(last)) - start

    def _identity(self, rootless: bool = False) -> bytes:
        return self.names.text


class ZipImages(TarImages):
    """`places` is (N, 5): the header's offset, the stored and the full size, deflated, checksum."""

    def stored(self, index: int) -> bytes:
        offset, size, full_size, deflated, checksum = self.places[index].tolist()
        try:
            member = self._read(index, *self._span(index))
            start = 30 + sum(struct.unpack("<26xHH", member[:30]))
            content = member[start : start + size]
            if len(content) < size:
                content = self._read(index, offset + start, size)
            if deflated:
                content = zlib.decompressobj(-15).decompress(content, min(full_size, 1 << 31) + 1)
        except (struct.error, zlib.error):
            content = b""
        if zlib.crc32(content) != checksum:
            raise UnreadableImage(self.name(index), "its checksum is wrong")
        return content

    def _span(self, index: int) -> storage.Span:
        offset, size = super()._span(index)
        return offset, max(min(size + _USUAL_ZIP_HEADER, self.file.status.size - offset), 0)


def _is_in_junk(name: str) -> bool:
    return any(map(is_junk, name.split("/")))


def fit_in_cache(paths: Sequence[str]) -> bool:
    """Whether these shards are in a bucket, and the cache can hold them all with room to spare."""
    if not (paths and storage.is_url(paths[0])):
        return False
    return sum(map(storage.size, paths)) <= 0.8 * storage.cache_budget()


def read_tar(path: str, options: ReadOptions = DEFAULTS, keep: bool | None = None) -> Source:
    """`keep` is `fit_in_cache` of all the shards with which it is read."""
    index = index_cache.index_of(path, fit_in_cache([path]) if keep is None else keep)
    source = _of_members(TarImages, path, index["files"], is_image)
    source.may_be_cached_whole = True
    texts = {
        sample_key(name): text for name, text in index["labels"].items() if not _is_in_junk(name)
    }
    if not texts:
        return _organised(
            source, _of_members(TarImages, path, index["files"], is_split_list), options
        )
    source.label_by([texts.get(sample_key(name), "") for name in source.names])
    source.describe(labels=CLS_FILES)
    return _as_samples(source, options)


def settle_labels(parts: Sequence[Source], options: ReadOptions, where: str) -> None:
    """Decide from the `.cls` files of all shards which texts, such as -1, mark a missing label."""
    shards = [part for part in parts if part.description.labels == CLS_FILES]
    if not shards or options.label_type == "numbers":  # which `labels.convert` reads as a column
        return
    whole = Chain(shards)
    whole.description = Description()  # to collect the notes on the labels alone
    codes, names = whole.class_names()
    cells = Names(names[code] for code in codes.tolist())
    as_classes = replace(options, label_type="classes")
    with contextlib.suppress(*([AmbiguousLabels] if options.label_type == "none" else ())):
        labels.label_from_text(whole, {".cls": cells}, as_classes, where)
    codes, names = whole.class_names()
    for shard, its_codes in zip(shards, np.split(codes, whole.starts[1:-1]), strict=True):
        shard.label_by(Coded(its_codes, names))
    shards[0].describe(" ".join(whole.description.notes))


def _as_samples(shard: TarImages, options: ReadOptions) -> Source:
    """In WebDataset, a key is one sample. Its other image files are its mask, or are left out."""
    chosen = sample_files(shard, shard.names, options, shard.path)
    source = chosen or shard
    names = Names(shard.names[n] for n in chosen.indexes.tolist()) if chosen else shard.names
    masks = find_masks(source, Listing(names), shard.path, options.masks or "")
    return with_masks(source, masks) if masks else source


def read_zip(path: str, options: ReadOptions = DEFAULTS) -> Source:
    members = _zip_members(path)
    lists = _of_members(ZipImages, path, members, is_split_list)
    return _organised(_of_members(ZipImages, path, members, is_image), lists, options)


def members_of(path: str, wanted: Callable[[str], bool]) -> TarImages:
    """The files of a tar or a zip file that have `wanted` names."""
    if path.lower().endswith(".zip"):
        return _of_members(ZipImages, path, _zip_members(path), wanted)
    files = index_cache.index_of(path, fit_in_cache([path]))["files"]
    return _of_members(TarImages, path, files, wanted)


def _zip_members(path: str) -> list[Member]:
    with storage.reading(path, zipfile.BadZipFile), storage.open(path) as file:
        infos = zipfile.ZipFile(file).infolist()
    named = [(info.filename.replace("\\", "/"), info) for info in infos]
    images = (info for name, info in named if is_image(name) and not _is_in_junk(name))
    if any(i.flag_bits & 1 or i.compress_type not in (0, zipfile.ZIP_DEFLATED) for i in images):
        raise DataError(f"{path} is encrypted or unusually compressed. Unpack it first.")
    return [
        (name, i.header_offset, i.compress_size, i.file_size, i.compress_type, i.CRC)
        for name, i in named
    ]


def _of_members(
    kind: type[TarImages], path: str, members: list[Member], wanted: Callable[[str], bool]
) -> TarImages:
    chosen = [member for member in members if wanted(member[0]) and not _is_in_junk(member[0])]
    chosen.sort(key=lambda member: composed(member[0]))
    return kind(path, [m[0] for m in chosen], [m[1:] for m in chosen])


def _organised(archive: TarImages, lists: TarImages, options: ReadOptions) -> Source:
    """As a folder, below any folders that hold everything, such as the one that was zipped."""
    archive.labelled_by_folders = True
    listing = Listing(archive.names)
    source = organise(archive, listing, archive.path, options.masks, skip=listing.top)
    split_by_lists(source, lists, options.needs_boxes)
    return source


def _wrapper(archive: TarImages) -> Folder:
    listing = Listing(archive.names)
    return listing.folders[0][: listing.top] if len(listing) else ()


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
            shard.describe(splits=SPLIT_FOLDERS)
            skip = max(depth, level + 1)
        else:
            skip = depth
        if len(wrapper) > skip and known.isdisjoint(shard.classes):
            shard.label_by([wrapper[skip]] * len(shard))
            shard.describe(labels=CLASS_FOLDERS)


def _are_classes(folders: list[str], shards: Sequence[TarImages]) -> bool:
    """`part-1/` in `part-1.tar` is no class."""
    stems = [os.path.splitext(os.path.basename(shard.path))[0] for shard in shards]
    spellings = {tuple(words(folder)) for folder in folders}
    numbered = len(spellings) == 1 and (folders == stems or bool(_PART_WORDS & set(*spellings)))
    return len(set(folders)) > 1 and not numbered
