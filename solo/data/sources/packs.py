"""The folder that `solo pack` writes: WebDataset shards, each with an index beside it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from solo import storage
from solo.data.infer.columns import named_column
from solo.data.infer.description import Part
from solo.data.infer.patterns import NO_MASKS
from solo.data.sources import pack_index
from solo.data.sources.archives import TarImages
from solo.data.sources.base import Chain, Source
from solo.data.sources.columns import set_unstated_groups, unstated_groups
from solo.data.sources.options import DEFAULTS, NO_COLUMN, ReadOptions, option
from solo.data.sources.targets import ABSENT, Masks, MultiLabels, Numbers
from solo.data.sources.text import Coded
from solo.errors import ConfigError, DataError
from solo.serialization import read_json

FORMAT_VERSION = 2  # version 1 holds no masks
MANIFEST = "pack.json"
HAD_BOXES = "had_boxes"  # in the manifest: the images had boxes, which a pack does not keep
_REQUESTS = 16  # at a time


def shard_paths(folder: Path, number: int) -> tuple[Path, Path]:
    """The shard, and its index, which is written after it and so marks it as whole."""
    shard, index = _names(number)
    return folder / shard, folder / index


def _names(number: int) -> tuple[str, str]:
    return f"shard-{number:06}.tar", f"shard-{number:06}.json"


def read_pack(folder: Path, options: ReadOptions = DEFAULTS) -> Source:
    """By the index of the whole pack. One with masks, or of version 1, has only its shards'."""
    folder = storage.as_path(folder)
    manifest = read_json(folder / MANIFEST, FORMAT_VERSION)
    shards = _shard_files(folder, manifest["shards"])
    pack: Source
    if storage.exists(folder / pack_index.DESCRIPTION):
        pack = whole = pack_index.Pack(folder, shards)
        _refuse_other_reading(folder, whole.keys, options)
        _add_unstated_groups(whole, whole.unstated_groups, options)
    else:
        pack = Chain([part for part, _ in _read_shards(folder, shards, options)])
    about = Part("pack", "the pack")
    pack.describe(groups=None if pack.groups is None else about, splits=pack.splits and about)
    if isinstance(pack.targets, Masks):
        values = pack.targets.stated_values
        pack.describe(masks=replace(about, keys={"mask_values": values} if values else {}))
    if pack.classes or isinstance(pack.targets, Numbers | MultiLabels):
        pack.describe(labels=about)
    if manifest.get(HAD_BOXES):
        pack.describe("The pack does not keep the boxes that its images had.", boxes=about)
    return pack


def write_index(folder: Path, draft: Path, keys: dict[str, Any]) -> list[str]:
    """Write the index of the finished pack in `folder` into `draft`. Returns the files' names."""
    shards = _shard_files(folder, read_json(folder / MANIFEST, FORMAT_VERSION)["shards"])
    parts, digests = zip(*_read_shards(folder, shards, DEFAULTS), strict=True)
    return pack_index.write_index(draft, Chain(parts), list(digests), keys)


def _shard_files(folder: Path, count: int) -> list[storage.Pinned]:
    files = storage.Pinned.in_folder(folder)
    shards = []
    for number in range(count):
        shard, index = _names(number)
        if not (shard in files and index in files):
            raise DataError(f"{folder} lacks {shard}. Run the same `solo pack` to finish it.")
        shards.append(files[shard])
    return shards


def _read_shards(
    folder: Path, shards: list[storage.Pinned], options: ReadOptions
) -> list[tuple[TarImages, str]]:
    """Each with the digest of what it was made from."""

    def read(number: int, shard: storage.Pinned) -> tuple[TarImages, str]:
        index = read_json(shard_paths(folder, number)[1], FORMAT_VERSION)
        pack_index.check_size(shard, index["bytes"])
        _refuse_other_reading(folder, index.get("keys", {}), options)
        part = TarImages(shard.path, index["names"], index["places"])
        part.label_by(index["classes"])
        _annotate(part, index)
        unstated = index.get("unstated_groups", {}).items()
        _add_unstated_groups(part, {h: np.array(ids, np.int64) for h, ids in unstated}, options)
        return part, index.get("digest", "")

    with ThreadPoolExecutor(_REQUESTS if storage.is_url(folder) else 1) as pool:
        return list(pool.map(read, range(len(shards)), shards))


def _refuse_other_reading(folder: Path, made_with: dict[str, Any], options: ReadOptions) -> None:
    """A pack holds one reading. A config may go on stating the one with which it was made."""
    if options.for_validation:
        return
    column = made_with.get("label_column", options.label_column)
    packed = ",".join(column if isinstance(column, list) else [column or ""])
    differs = {
        "label_column": packed.casefold() != ",".join(options.label_columns).casefold(),
        "masks": options.masks not in (NO_MASKS, made_with.get("masks")),
    }
    for name, is_other in differs.items():
        if is_other and getattr(options, name):
            raise ConfigError(
                f"{folder} was not packed with this {option(name)}. Leave it out, or pack the "
                "images again with it."
            )


def annotations(source: Source) -> dict[str, Any]:
    """What a shard's index holds of its images beyond their classes. Each entry is optional."""
    entries: dict[str, Any] = {}
    if source.splits:
        entries["splits"] = [source.splits.values[code] for code in source.splits.codes.tolist()]
    if source.groups is not None:
        entries["groups"] = source.groups.tolist()
    if unstated := unstated_groups(source):
        entries["unstated_groups"] = {header: ids.tolist() for header, ids in unstated.values()}
    if isinstance(source.targets, Numbers | MultiLabels):
        entries[source.targets.kind] = [source.targets.names, source.targets.values.tolist()]
    if isinstance(source.targets, Masks):
        entries["mask_values"] = source.targets.stated_values
    return entries


def _add_unstated_groups(
    part: TarImages | pack_index.Pack, columns: dict[str, np.ndarray], options: ReadOptions
) -> None:
    """Columns such as `patient`, which `data.group_column` may still name."""
    if options.group_column == NO_COLUMN:
        part.groups = None
    if not columns or part.groups is not None:
        return
    if options.group_header:
        header = named_column(list(columns), options.group_header, "group_column", part.path)
        part.groups = columns[str(header)]
    elif not options.group_column:
        set_unstated_groups(part, part.path, columns)


def _annotate(part: TarImages, index: dict[str, Any]) -> None:
    if "made_from" in index:
        part.made_from = np.array(index["made_from"], np.int64).reshape(-1, 2)
    if "splits" in index:
        part.splits = Coded.of(index["splits"])
    if "groups" in index:
        part.groups = np.array(index["groups"], np.int64)
    for kind, dtype in ((Numbers, np.float32), (MultiLabels, np.int8)):
        if kind.kind in index:
            names, values = index[kind.kind]
            part.targets = kind(names, np.array(values, dtype).reshape(-1, len(names)))
    if "masks" in index:  # each image's as [name, offset, size], or null
        known = np.array([mask is not None for mask in index["masks"]], bool)
        members = list(filter(None, index["masks"]))
        stored = TarImages(part.path, [m[0] for m in members], [m[1:] for m in members])
        masks = Masks.at(stored, np.where(known, known.cumsum() - 1, ABSENT))
        part.targets = replace(masks, stated_values=index["mask_values"])
