"""`metadata.csv` or `metadata.jsonl` beside the images, as Hugging Face's imagefolder has them."""

import os
from collections.abc import Sequence

import numpy as np

from solo import storage
from solo.batch import NO_LABEL
from solo.data.sources.addresses import normalised
from solo.data.sources.base import NO_GROUP, Chain, Source
from solo.data.sources.identity import name_ids
from solo.data.sources.lists import NotAboutImages, read_list
from solo.data.sources.options import ReadOptions
from solo.data.sources.splits import split_names
from solo.data.sources.targets import ABSENT, Masks, rows_at
from solo.data.sources.text import Coded
from solo.errors import log

_NAMES = ("metadata.csv", "metadata.jsonl")


def with_metadata(images: Source, root: str, paths: Sequence[str], options: ReadOptions) -> Source:
    """`images` with what the metadata files among `paths` say of them."""
    tables = []
    for path in paths:
        if path.rpartition("/")[2].lower() in _NAMES:
            try:
                tables.append(read_list(os.path.join(root, path), options))
            except NotAboutImages as error:
                log.warning(f"{path} is ignored. {error}")
    if not tables:
        return images
    table = Chain(tables)
    image_ids, listed_ids = name_ids(images), name_ids(table)
    if isinstance(table.targets, Masks):  # which the folder's listing may have taken for images
        if len(split_names(table)) < 2:
            _copy_splits(images, table, _rows_of(listed_ids, image_ids))
        return table
    rows = _rows_of(image_ids, listed_ids)
    about = table.description
    images.table = table.table_rows.take(rows)
    images.describe(" ".join(about.notes), boxes=about.boxes)
    if unlisted := int((rows == ABSENT).sum()):
        images.describe(f"The metadata lists all images but {unlisted:,}.")
    _describe_other_rows(images, table, np.flatnonzero(~np.isin(listed_ids, image_ids)))
    if table.labelled or table.targets:
        images.labels = rows_at(table.labels, rows, NO_LABEL)
        images.classes = table.classes
        images.targets = table.targets.take(rows) if table.targets else images.targets
        images.describe(labels=about.labels)
    if table.groups is not None:
        images.groups = rows_at(table.groups, rows, NO_GROUP)
        images.describe(groups=about.groups)
    if len(split_names(table)) > 1 or not images.splits:
        _copy_splits(table, images, rows)
    return images


def _copy_splits(origin: Source, to: Source, rows: np.ndarray) -> None:
    """`rows` has the position in `origin` of each image of `to`."""
    if origin.splits:
        codes, names = origin.splits
        to.splits = Coded(rows_at(codes, rows, len(names)), [*names, "other"])
        to.describe(splits=origin.description.splits)


def _describe_other_rows(images: Source, table: Source, rows: np.ndarray) -> None:
    """`rows` name none of the `images`."""
    paths = dict.fromkeys(normalised(table.name(row)) for row in rows.tolist())
    images.describe(missing=tuple(path for path in paths if not storage.is_file(path)))
    if others := [path for path in paths if storage.is_file(path)]:
        images.describe(
            f"The metadata also lists {len(others):,} files that are not among the folder's "
            f"images, such as {others[0]}."
        )


def _rows_of(wanted: np.ndarray, listed: np.ndarray) -> np.ndarray:
    """The position of each `wanted` id among the `listed` ones."""
    order = np.argsort(listed, kind="stable")
    rows = order[np.searchsorted(listed, wanted, sorter=order).clip(max=len(order) - 1)]
    return np.where(listed[rows] == wanted, rows, ABSENT)
