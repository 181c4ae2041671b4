"""Finished scores, each in a file that is named after all that decides it."""

import contextlib
import hashlib
import uuid
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from solo import storage
from solo.data.groups import with_likely_groups
from solo.data.sources import identity
from solo.data.sources.targets import Masks, MultiLabels, Numbers
from solo.errors import DataError
from solo.eval.intervals import Interval
from solo.evaluation.tasks import DownstreamTask
from solo.serialization import read_json, write_json
from solo.version import __version__

FORMAT_VERSION = 1
_FOLDER = ".solo-scores"


class Scored(NamedTuple):
    interval: Interval
    guessing: float
    train_images: int
    val_images: int
    metric: str  # its name


def data_fingerprint(task: DownstreamTask) -> str:
    """A digest of the images' bytes, their targets and their groups."""
    digest = hashlib.sha256(ascii([task.name, task.outputs()]).encode())
    for side in (task.train, task.val):
        images = identity.digests(side, np.arange(len(side)))
        if not images.any():  # a Dataset that is too large to be read for this
            return uuid.uuid4().hex
        digest.update(ascii([len(side), side.classes]).encode())
        for values in (images, side.labels, with_likely_groups(side).group_numbers()):
            digest.update(values.tobytes())
        if isinstance(side.targets, Masks):
            digest.update(ascii(side.targets.stated_values).encode())
            for index in range(len(side)):
                digest.update(side.targets.read(index).tobytes())
        elif isinstance(side.targets, Numbers | MultiLabels):
            digest.update(side.targets.values.tobytes())
    return digest.hexdigest()


def remembered(out: Path, deciding: list[object], compute: Callable[[], Scored]) -> Scored:
    """What `compute` gave for the same `deciding` values, in this folder. If nothing, it runs."""
    name = hashlib.sha256(ascii([__version__, *deciding]).encode()).hexdigest()[:32]
    path = out / _FOLDER / f"{name}.json"
    if storage.is_file(path):
        with contextlib.suppress(DataError, KeyError, TypeError):  # it is only a cache
            stored = read_json(path, FORMAT_VERSION)["score"]
            return Scored(**stored | {"interval": Interval(**stored["interval"])})
    scored = compute()
    storage.make_folder(path.parent)
    stored = scored._asdict() | {"interval": asdict(scored.interval)}
    write_json(path, {"format_version": FORMAT_VERSION, "score": stored})
    return scored
