"""From each image's record to `Boxes` in the image's own pixels."""

import itertools
import os
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from solo.config.blocks.data import BoxFormat
from solo.data.boxes import frames, layouts
from solo.data.boxes.documents import Document, Object
from solo.data.boxes.outlines import OutlineMasks, Shapes
from solo.data.boxes.pairing import Match, documents_of
from solo.data.infer.description import some
from solo.data.sources.base import Source, Subset, in_order
from solo.data.sources.targets import ABSENT, Boxes, Findings, Masks


def assemble(
    images: Source, matches: Mapping[int, Match], are_empty: np.ndarray, stated: BoxFormat
) -> Boxes:
    """`are_empty` marks the images that have no record and are known to show no object."""
    counts = np.zeros(len(images), np.int64)
    sizes = np.zeros((len(images), 2), np.int64)
    known = are_empty.copy()
    kinds: dict[tuple[str, str], list[int]] = defaultdict(list)
    for position, (document, record, _) in matches.items():
        known[position], counts[position], sizes[position] = True, len(record.objects), record.size
        kinds[document.format, "" if document.is_for_one_image else document.path].append(position)
    objects = [each for position in sorted(matches) for each in matches[position].record.objects]
    owners = np.repeat(np.arange(len(images)), counts)
    values = np.fromiter((each.box for each in objects), (np.float64, 4), len(objects))
    is_extent = np.fromiter((each.is_extent for each in objects), bool, len(objects))

    groups = []
    firsts = [0, *counts.cumsum().tolist()]
    is_relative = np.zeros(len(objects), bool)
    for positions in kinds.values():
        its_rows = (range(firsts[n], firsts[n + 1]) for n in sorted(positions))
        if len(rows := np.fromiter(itertools.chain.from_iterable(its_rows), np.int64)):
            document = matches[positions[0]].document
            numbers = layouts.Numbers(values[rows], is_extent[rows])
            where = place_of([matches[position].document for position in positions])
            is_relative[rows] = layouts.are_fractions(numbers, document, stated, where)
            groups.append((rows, numbers, document, where))

    real = frames.measure(images, np.unique(owners[~is_relative]))
    corners = np.zeros_like(values)
    for rows, numbers, document, where in groups:
        relative = bool(is_relative[rows[0]])
        sides = [np.ones((len(rows), 2))] if relative else _sides(real, sizes, owners[rows])
        layout = layouts.choose_layout(numbers, sides, document, stated, relative, where)
        corners[rows] = layouts.as_corners(numbers, layout)
    is_backward = np.asarray((corners[:, 2:] < corners[:, :2]).any(1))
    corners = np.sort(corners.reshape(-1, 2, 2), axis=1).reshape(-1, 4)

    reach = np.zeros((len(images), 2))
    np.maximum.at(reach, owners, corners[:, [3, 2]])
    sizes = frames.with_stored_sizes(real, sizes, reach)
    seen, wrong_size = frames.settle(images, real, sizes, reach, counts)
    corners = frames.upright(corners, seen[owners])
    limits = np.where(seen[owners][:, [1, 0]] > 0, seen[owners][:, [1, 0]], np.inf)
    limits = np.tile(np.where(is_relative[:, None], 1, limits), 2)
    cut = corners.clip(0, limits)
    area, inner = ((each[:, 2:] - each[:, :2]).prod(1) for each in (corners, cut))
    inside = np.divide(inner, area, out=np.ones(len(area)), where=area > 0)
    for rows, _, _, where in groups:
        layouts.refuse_many_astray(is_backward[rows], inside[rows], where)

    kept = inner > 0
    slack = np.where(is_relative, 1e-3, 0.5)
    is_cut = kept & (np.abs(cut - corners).max(1, initial=0) > slack)
    findings = Findings(
        cut=_by_name(images, owners[is_cut]),
        dropped=_by_name(images, owners[~kept]),
        wrong_size=wrong_size,
    )
    objects = list(itertools.compress(objects, kept.tolist()))
    names = _names(documents_of(matches), objects)
    numbers_of = {name: number for number, name in enumerate(names)}
    classes = np.fromiter((numbers_of[each.label] for each in objects), np.int64, len(objects))
    is_crowd = np.fromiter((each.is_crowd for each in objects), bool, len(objects))
    counts = np.bincount(owners[kept], minlength=len(images))
    spans = np.stack([np.cumsum(counts) - counts, counts], axis=1)
    spans[~known] = ABSENT
    columns = cut[kept], classes, is_crowd, is_relative[kept]
    masks = None
    if any(each.outline for each in objects):
        blob = np.frombuffer(b"".join(each.outline for each in objects), np.uint8)
        starts = np.cumsum([0, *(len(each.outline) for each in objects)])
        everything = np.arange(len(images))
        drawn = OutlineMasks(
            Subset(images, everything), Shapes(spans, blob, starts, *columns), seen, names
        )
        masks = Masks.at(drawn, np.where(known, everything, ABSENT))
    return Boxes(names, spans, *columns, masks, findings)


def _sides(real: np.ndarray, stated: np.ndarray, owners: np.ndarray) -> list[np.ndarray]:
    """The widths and heights that the boxes may be in: those of the files, and those stated."""
    of_files = np.where(real[:, :2] > 0, real[:, :2], np.inf)
    return [each[owners][:, ::-1] for each in (of_files, np.where(stated > 0, stated, of_files))]


def _by_name(images: Source, owners: np.ndarray) -> dict[str, int]:
    positions, counts = np.unique(owners, return_counts=True)
    return dict(zip(map(images.name, positions.tolist()), counts.tolist(), strict=True))


def _names(documents: list[Document], objects: list[Object]) -> list[str]:
    """The classes that the files declare, in their order, and then any others of the objects."""
    lists = {id(each.names): each.names for each in documents}  # YOLO's files share theirs
    declared = dict.fromkeys(name for names in lists.values() for name in names)
    return [*declared, *in_order({each.label for each in objects} - declared.keys())]


def place_of(documents: list[Document]) -> str:
    """The files for many images, and the folders of those for one."""
    places = (os.path.dirname(d.path) if d.is_for_one_image else d.path for d in documents)
    return some(dict.fromkeys(places))
