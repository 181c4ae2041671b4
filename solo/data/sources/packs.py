"""The folder that `solo pack` writes: WebDataset shards, each with an index beside it."""

import os
from pathlib import Path

from solo import files
from solo.data.sources.archives import TarImages
from solo.data.sources.base import Chain, Source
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
        parts.append(TarImages(str(shard), index["names"], index["places"], index["classes"]))
    return Chain(parts)
