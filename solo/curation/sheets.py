"""The sheet on which `solo check` draws some images' boxes or masks."""

import contextlib
from collections.abc import Mapping

import numpy as np
from PIL import Image

from solo import rng
from solo.data.boxes.frames import frame_of
from solo.data.decode.decoder import Decoder
from solo.data.infer.mask_values import read_values, survey
from solo.data.sources.base import Source
from solo.data.sources.targets import Boxes, Masks
from solo.errors import DataError, SoloError
from solo.reports.overlays import draw_boxes, draw_mask
from solo.reports.pictures import sheet
from solo.reports.thumbnails import thumbnail

_IMAGES = 12
_COLUMNS = 4
_SIDE = 400
_FLAWED = 2  # of each split and kind, which are drawn first
_MASKS_SURVEYED = 64  # of each split, for what their values mean

Chosen = list[tuple[Source, int]]


def annotated(sources: Mapping[str, Source]) -> Image.Image | None:
    """Images of each split with their boxes or masks. None if no image has any."""
    sides = [s for s in sources.values() if isinstance(s.targets, Boxes | Masks)]
    orders = [(side, order) for side in sides if (order := _in_order(side))]
    each = max(_IMAGES // max(len(orders), 1), 2)
    chosen = [(side, index) for side, order in orders for index in order[:each]]
    others = [(side, index) for side, order in orders for index in order[each:_MASKS_SURVEYED]]
    box_names = [s.targets.names for s in sides if isinstance(s.targets, Boxes)]
    names = list(dict.fromkeys(name for its_names in box_names for name in its_names))
    masks, mask_names = _mask_classes(chosen, [] if box_names else others)
    pictures = []
    for (source, index), classes in zip(chosen, masks, strict=True):
        picture = _picture(source, index)
        if classes is not None and not box_names:
            picture = draw_mask(picture, classes, mask_names)
        elif classes is not None:  # polygons take the colours of their boxes
            numbers = [names.index(name) if name in names else -1 for name in mask_names]
            picture = draw_mask(picture, np.array([*numbers, -1])[classes], names, legend=False)
        if isinstance(source.targets, Boxes):
            with contextlib.suppress(DataError):  # an unreadable image, which the report lists
                height, width = frame_of(source, index)[:2]
                own = source.targets.with_names(names).of(index, height, width)
                notes = ["(crowd)" * is_crowd for is_crowd in own.is_crowd.tolist()]
                picture = draw_boxes(
                    picture, own.corners, own.classes, names, notes, (height, width)
                )
        pictures.append(picture)
    rows = [pictures[start : start + _COLUMNS] for start in range(0, len(pictures), _COLUMNS)]
    return sheet(rows) if rows else None


def _in_order(source: Source) -> list[int]:
    """The annotated images, shuffled. Some with flaws come first, and then one of each class."""
    targets = source.targets
    assert targets
    order = rng.permutation(rng.key("sheet"), len(source))
    order = order[targets.known[order]]
    if not isinstance(targets, Boxes):
        return list(order.tolist())
    shuffled = targets.take(order)
    owners = np.repeat(order, shuffled.counts)
    _, firsts, counts = np.unique(
        shuffled.classes[shuffled.rows()], return_index=True, return_counts=True
    )
    flawed = []
    for names in (targets.findings.wrong_size, targets.findings.cut):
        flawed += [n for n in order.tolist() if names and source.name(n) in names][:_FLAWED]
    of_classes = owners[firsts[np.argsort(counts, kind="stable")]].tolist()
    with_boxes = order[np.argsort(shuffled.counts == 0, kind="stable")].tolist()
    return list(dict.fromkeys([*flawed, *of_classes, *with_boxes]))


def _mask_classes(chosen: Chosen, others: Chosen) -> tuple[list[np.ndarray | None], list[str]]:
    """Each pixel's class in the `chosen` images' masks, and the classes' names."""
    found: list[np.ndarray | None] = [None] * len(chosen)
    surveys = {}
    stated = ""
    for number, (source, index) in enumerate(chosen + others):
        masks = source.targets.as_masks() if isinstance(source.targets, Boxes) else source.targets
        if isinstance(masks, Masks):
            stated = masks.stated_values or stated
            with contextlib.suppress(DataError):
                surveys[number], positions = survey(masks.open(index), masks.name(index))
                if number < len(chosen):
                    step = max(1, min(positions.shape) // (2 * _SIDE))
                    found[number] = positions[::step, ::step].copy()
    try:
        values = read_values(list(surveys.values()), stated) if surveys else None
    except SoloError:  # the report says why
        values = None
    tables = dict(zip(surveys, values.tables, strict=True)) if values else {}
    classes = [tables[n][p] if n in tables and p is not None else None for n, p in enumerate(found)]
    return classes, values.names if values else []


def _picture(source: Source, index: int) -> Image.Image:
    """A small image is enlarged, so that the names leave some of it to be seen."""
    picture = thumbnail(source, index, Decoder(), _SIDE)
    zoom = _SIDE // max(picture.size)
    return picture.resize((zoom * picture.width, zoom * picture.height), Image.Resampling.NEAREST)
