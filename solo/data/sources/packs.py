"""The folder that `solo pack` writes: WebDataset shards, each with an index beside it."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from solo import files
from solo.data.sources.archives import TarImages
from solo.data.sources.base import Chain, Source
from solo.data.sources.targets import MultiLabels, Numbers
from solo.data.sources.text import Coded
from solo.errors import DataError

FORMAT_VERSION = 1
MANIFEST = "pack.json"


def shard_paths(folder: Path, number: int) -> tuple[Path, Path]:
    """The shard, and its index, which is written after it and so marks it as whole."""
    return folder / f"shard-{number:06}.tar", folder / f"shard-{number:06}.json"


def read_pack(folder: Path) -> Source:
    parts = []
    for number in range(files.read_json(folder / MANIFEST, FORMAT_VERSION)["shards"]):
        shard, index_path = shard_paths(folder, number)
        if not (shard.exists() and index_path.exists()):
            raise DataError(f"{folder} lacks {shard.name}. Run the same `solo pack` to finish it.")
        index = files.read_json(index_path, FORMAT_VERSION)
        if os.path.getsize(shard) != index["bytes"]:
            raise DataError(f"{shard} has changed or is cut short. Run the same `solo pack` again.")
        part = TarImages(str(shard), index["names"], index["places"], index["classes"])
        _annotate(part, index)
        parts.append(part)
    return Chain(parts)


def annotations(source: Source) -> dict[str, Any]:
    """What a shard's index holds of its images beyond their classes. Each entry is optional."""
    entries: dict[str, Any] = {}
    if source.splits:
        entries["splits"] = [source.splits.values[code] for code in source.splits.codes.tolist()]
    if source.groups is not None:
        entries["groups"] = source.groups.tolist()
    if isinstance(source.targets, Numbers | MultiLabels):
        entries[source.targets.kind] = [source.targets.names, source.targets.values.tolist()]
    return entries


def _annotate(part: Source, index: dict[str, Any]) -> None:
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
