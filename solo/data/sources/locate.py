"""From what a user names (folders, tables, archives, patterns) to a source.

A kind of file is one reader, and one line in `READERS`. `archives.read_zip` is a short example.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from solo import progress, storage
from solo.data.boxes import entries
from solo.data.boxes.attach import attach_boxes
from solo.data.boxes.projects import yaml_in_place_of
from solo.data.decode.decoder import EXTENSIONS
from solo.data.infer.description import Part, some
from solo.data.infer.id_lists import is_split_list, split_by_lists
from solo.data.infer.legend import Legend
from solo.data.infer.listing import Listing
from solo.data.infer.masks import AmbiguousMasks
from solo.data.infer.patterns import NO_MASKS
from solo.data.infer.summary import summary
from solo.data.sources import archives, arrays, external_masks, hdf5, labels, lists, packs, parquet
from solo.data.sources.base import Chain, Source
from solo.data.sources.folders import Files, files_below, images_among, is_image, one_image
from solo.data.sources.from_paths import add_empty_masks, organise
from solo.data.sources.list_format import Opened
from solo.data.sources.metadata import with_metadata
from solo.data.sources.options import DEFAULTS, ReadOptions, option
from solo.data.sources.splits import ALL, choose_split, split_by_file_name, split_names, unified
from solo.data.sources.targets import Boxes, Masks
from solo.data.sources.unused import unused_options
from solo.errors import AccessError, ConfigError, DataError, MissingExtra, SoloError, log
from solo.machine import usable_cores
from solo.storage import Places, listed

Reader = Callable[[str, ReadOptions], Source | None]  # None for a file without images

# Files that hold images themselves. A folder of them is read as one collection.
READERS: dict[str, Reader] = {
    ".tar": archives.read_tar,
    ".zip": archives.read_zip,
    ".h5": hdf5.read_h5,
    ".hdf5": hdf5.read_h5,
    ".parquet": parquet.read_parquet,
    ".npz": arrays.read_npz,
}
_FEW_IMAGES = 64  # so few, beside shards, may be previews
_DOWNLOADS = 8  # of shards at a time
_ADVICE = {
    **dict.fromkeys((".gz", ".tgz", ".xz", ".bz2", ".7z", ".rar"), " Unpack it first."),
    **dict.fromkeys((".xls", ".xlsx", ".ods", ".numbers"), ' Save it as "CSV UTF-8".'),
}


class NoImages(DataError):
    """A place that can be read, and holds no images."""


def open_images(
    paths: Places,
    key: str,
    options: ReadOptions = DEFAULTS,
    usual: Sequence[str] = (ALL,),
) -> Source:
    """The split that `options` ask for, or else the first of the `usual` ones.

    `key` names the images in messages.
    """
    source = open_collection(paths, key, options=options)
    if options.for_validation:
        return choose_split(source, options.val_split, usual, key, "val_split")
    return choose_split(source, options.split, usual, key)


def open_collection(paths: Places, key: str, options: ReadOptions = DEFAULTS) -> Source:
    """The images of all splits."""
    with _naming(key, ConfigError):
        given = [storage.absolute(path) for path in listed(paths)]
    with storage.remembering(), _naming(key, AccessError, MissingExtra):
        return _open_collection(given, key, options)


@contextlib.contextmanager
def _naming(key: str, *kinds: type[SoloError]) -> Iterator[None]:
    """Put `key` before the messages of `storage`, which knows only the URL."""
    try:
        yield
    except kinds as error:
        raise type(error)(f"{key}: {error}") from None


def _open_collection(given: list[str], key: str, options: ReadOptions) -> Source:
    Legend.parse(options.mask_values or "")  # a mistake in it should not wait for the listing
    given = [yaml_in_place_of(path, options) for path in given]
    each = [_open_pattern(path, key, options, len(given) == 1) for path in given]
    parts = [part for its_parts in each for part in its_parts]
    if not parts:
        where = ", ".join(given) or "it"
        raise NoImages(
            f"{key}: {where} holds no images ({' '.join(EXTENSIONS)}). For videos, run `solo pack`."
        )
    archives.settle_labels(parts, options, key)
    if options.extra_columns and not options.for_validation:
        _require_tables(given, each)
    source = Chain(parts) if len(parts) > 1 else parts[0]
    source.path_starts = np.cumsum([0, *(sum(map(len, its_parts)) for its_parts in each)])
    if len(parts) > 1:
        assert isinstance(source, Chain)
        source = external_masks.among_parts(source, key, options.masks)
    _apply_mask_pattern(source, given, key, options)
    documents = [part.document for part in parts if part.document]
    for part in parts:
        part.document = None
    places = [path for pattern in given for path in _matches(pattern, key)] if options.seeks else []
    attach_boxes(source, places, key, options, documents if len(documents) == len(parts) else [])
    _apply_mask_values(source, key, options)
    add_empty_masks(source, options)
    if options.group_header and source.groups is None and not options.for_validation:
        raise ConfigError(f"{option('group_column')} is set, but {key} has no table of columns.")
    if unused := unused_options(options, source):
        log.warning(f"{key} is no table, so it is read without {some(map(option, unused))}.")
    labels.convert(source, options, key)
    source.splits = source.splits and unified(source.splits)
    source.opened = source.opened or Opened.of(given, options)
    if missing := source.description.missing:
        name = os.path.basename(missing[0])
        source.describe(f"{len(missing):,} images in the metadata have no file, such as {name}.")
    progress.note("\n".join(summary(source, key, reads_labels=options.label_type != "none")))
    for warning in source.description.warnings(key):
        log.warning(warning)
    return source


def _require_tables(given: list[str], each: list[list[Source]]) -> None:
    """`each` has the parts of each path, which must all have `data.extra_columns`."""
    for path, parts in zip(given, each, strict=True):
        if all(part.table and part.table.tables[0].extras for part in parts):
            continue
        if storage.exists(os.path.join(path, packs.MANIFEST)):
            raise ConfigError(
                f"data.extra_columns: {path} is a pack, which does not keep a table's other "
                "columns. Train on the table itself, or on Parquet files with the images in them."
            )
        raise ConfigError(
            f"data.extra_columns is set, but the images in {path} come from no table. Give the "
            "table in place of the folder, name it metadata.csv, or leave the key out."
        )


def _apply_mask_pattern(source: Source, given: list[str], key: str, options: ReadOptions) -> None:
    """`data.masks`, if it names pictures and no reader has followed it yet."""
    pattern = None if options.names_polygons else options.masks
    found = source.description.masks
    if pattern and pattern.lower() == NO_MASKS:
        if isinstance(source.targets, Masks):
            source.targets = None
            source.describe(masks=None)
    elif pattern and not (found and (found.origin == "pack" or found.keys.get("masks") == pattern)):
        starts = [storage.spelled(options.root)] if options.root else []
        starts += [os.path.dirname(path) for path in given if storage.is_file(path)][:1]
        is_attached = external_masks.attach_stated(source, pattern, starts, key)
        if not is_attached and not options.for_validation:
            raise ConfigError(
                f"{option('masks')} is {pattern}, which fits no image file in {key} or near it. "
                "Give a folder such as masks/, or a name such as '*_mask.png'."
            )


def _apply_mask_values(source: Source, key: str, options: ReadOptions) -> None:
    if isinstance(source.targets, Boxes) and (source.targets.masks or options.needs_boxes):
        return
    values = options.mask_values or source.description.keys().get("mask_values")
    if values and isinstance(source.targets, Masks):
        source.targets = replace(source.targets, stated_values=values)
        part = source.description.masks or Part("files", "their own files")
        source.describe(masks=replace(part, keys={**part.keys, "mask_values": values}))
    elif options.mask_values and not options.for_validation:
        raise ConfigError(f"{option('mask_values')} is set, but {key} has no masks.")


def holds_splits(source: Source) -> bool:
    return len(split_names(source)) > 1


def _matches(path: str, key: str) -> list[str]:
    """A path as it is, or else as a pattern: `*.tar`, or WebDataset's `{000..009}`."""
    if storage.exists(path):
        return [path]
    if span := re.search(r"\{(\d{1,7})\.\.(\d{1,7})\}", path):
        numbers = (str(n).zfill(len(span[1])) for n in range(int(span[1]), int(span[2]) + 1))
        return [found for n in numbers for found in _matches(path.replace(span[0], n, 1), key)]
    if matches := storage.glob(path):
        return matches
    raise DataError(f"{key}: there is no file or folder {path}.")


def _open_pattern(pattern: str, key: str, options: ReadOptions, alone: bool) -> list[Source]:
    with _naming(key, ConfigError):
        paths = _matches(pattern, key)
    if len(paths) > 1:
        return _open_together(paths, key, options)
    shape = arrays.npy_shape(paths[0]) if alone and paths[0].lower().endswith(".npy") else ()
    if len(shape) == 3 and min(shape) > 4 and not shape[0] == shape[1] != shape[2]:
        log.warning(
            f"{paths[0]} is read as a stack of {shape[0]} grey images. If it is one image with "
            "many bands, give the folder that holds it."
        )
        return [arrays.read_npy(paths[0], options)]
    return _open(paths[0], key, options)


def _open_together(
    paths: list[str], key: str, options: ReadOptions, stacks: Sequence[str] = ()
) -> list[Source]:
    """Shards, which are indexed side by side. Their names may say which split each belongs to."""
    tars = {path for path in paths if path.lower().endswith(".tar") and storage.is_file(path)}
    keep = archives.fit_in_cache(list(tars))

    def read(path: str) -> list[Source]:
        if path in tars:
            return list(filter(None, [archives.read_tar(path, options, keep)]))
        return [arrays.read_npy(path, options)] if path in stacks else _open(path, key, options)

    top = storage.spelled(os.path.commonpath([os.path.dirname(path) for path in paths]))
    parts = []
    stems = []
    threads = _DOWNLOADS if storage.is_url(paths[0]) else usable_cores()
    with progress.activity(f"Indexing {len(paths)} files in {top}") as work:
        each = storage.side_by_side(read, paths, threads)
        for done, (path, found) in enumerate(zip(paths, each, strict=True), 1):
            work.detail = f"{done} of {len(paths)}"
            parts += found
            stems += [os.path.splitext(os.path.relpath(path, top))[0]] * len(found)
    archives.label_together(parts)
    if not any(is_image(path) and path not in stacks for path in paths):
        split_by_file_name(parts, stems)
        for part in parts:
            if part.splits and not part.description.splits:
                part.describe(splits=Part("files", "the files' names"))
    return parts


def _open(path: str, key: str, options: ReadOptions) -> list[Source]:
    suffix = os.path.splitext(path)[1].lower()
    source: Source | None
    if storage.is_folder(path):
        return [part for part in _open_folder(path, options) if len(part)]
    if suffix in READERS:
        source = READERS[suffix](path, options)
    elif suffix in lists.SUFFIXES:
        source = lists.read_list(path, options, open_collection)
        if source and not (source.labelled or source.targets or options.masks):
            external_masks.attach_nearby(source, path)
    elif suffix in entries.SUFFIXES:
        inner = replace(options, root=None)
        return entries.open_annotations(path, options, lambda place: _open(place, key, inner))
    elif suffix == ".npy" and len(arrays.npy_shape(path)) == 4:
        source = arrays.read_npy(path, options)
    elif is_image(path):
        source = one_image(path)
    else:
        kinds = " ".join((*lists.SUFFIXES, *READERS, *entries.SUFFIXES))
        raise DataError(
            f"{key}: {path} is not a folder, an image or one of {kinds}.{_ADVICE.get(suffix, '')}"
        )
    return [source] if source else []


def _open_folder(root: str, options: ReadOptions) -> list[Source]:
    if storage.exists(os.path.join(root, packs.MANIFEST)):
        return [packs.read_pack(storage.as_path(root), options)]
    paths = files_below(root)
    images = images_among(root, paths)
    shards = [path for path in paths if path.lower().endswith(tuple(READERS))]
    stacks = []
    if len(images) <= _FEW_IMAGES:
        stacks = arrays.image_stacks_among(root, [p for p in images if p.lower().endswith(".npy")])
    if stacks:
        images = [path for path in images if not path.lower().endswith(".npy")]
    if (shards or stacks) and len(images) <= max(_FEW_IMAGES, len(shards)):
        parts = _open_shards(root, shards, stacks, options, beside_images=bool(images))
        if sum(map(len, parts)) > len(images):
            if images:
                log.warning(
                    f"{root} is read as shards. Its {len(images)} loose images, such as "
                    f"{images[0]}, are left out."
                )
            return parts
    if not images:
        return []
    source = _open_images(root, images, paths, options)
    if shards:
        source.describe(f"Only the image files are read, and not {some(shards)}.")
    return [source]


def _open_images(root: str, images: list[str], paths: list[str], options: ReadOptions) -> Source:
    """`paths` are all the files below `root`, of which some may describe the `images`."""
    files = Files(root, images)
    listing = Listing(files.paths)
    try:
        source = organise(files, listing, root, options.masks)
    except AmbiguousMasks:
        source = with_metadata(organise(files, listing, root, NO_MASKS), root, paths, options)
        if options.masks or not isinstance(source.targets, Masks):
            raise
        return source
    source = with_metadata(source, root, paths, options)
    split_by_lists(source, Files(root, filter(is_split_list, paths)), options.needs_boxes)
    return source


def _open_shards(
    root: str, shards: list[str], stacks: list[str], options: ReadOptions, beside_images: bool
) -> list[Source]:
    """Beside images, a file that cannot be read is just another file."""
    stacks = [os.path.join(root, path) for path in stacks]
    paths = [os.path.join(root, path) for path in shards] + stacks
    with contextlib.suppress(*([DataError] if beside_images else ())):
        return _open_together(paths, root, options, stacks)
    return []
