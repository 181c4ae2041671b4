"""Which images of a collection stay, once its copies are known."""

from collections.abc import Hashable

import numpy as np

from solo.batch import NO_LABEL
from solo.curation.duplicates import Duplicates
from solo.data.decode.decoder import UnreadableImage
from solo.data.sources.base import Source
from solo.data.sources.splits import TEST, VAL, role
from solo.data.sources.targets import Boxes, Masks
from solo.errors import log

_MASK_CELLS = 32  # on a side, at which two masks are compared


def held_out(source: Source) -> np.ndarray:
    """Whether each image is in a validation or test split, beside images that are not."""
    if not source.splits:
        return np.zeros(len(source), bool)
    codes, names = source.splits
    found = np.array([role(name) in (VAL, TEST) for name in names])[codes]
    return found & ~found.all()


def leaks(duplicates: Duplicates, is_held_out: np.ndarray) -> np.ndarray:
    """(L, 2): each training image that has a held-out copy, and that copy."""
    groups = duplicates.groups
    in_group = np.full(len(groups), -1)
    in_group[groups[is_held_out]] = np.flatnonzero(is_held_out)
    copies = in_group[groups]
    links = np.concatenate([duplicates.links, duplicates.links[:, ::-1]])
    direct = links[is_held_out[links[:, 1]]]  # these two may have joined different groups
    copies[direct[:, 0]] = direct[:, 1]
    leaking = np.flatnonzero((copies >= 0) & ~is_held_out)
    return np.stack([leaking, copies[leaking]], axis=1)


def kept(
    source: Source, duplicates: Duplicates, is_held_out: np.ndarray, leaking: np.ndarray
) -> np.ndarray:
    """The positions to keep: all held-out images, so that scores on them stay comparable, and of
    the others that do not leak, the best of each group for each label that it has."""
    is_kept = np.ones(len(source), bool)
    is_kept[leaking] = False
    groups = duplicates.groups[: len(source)]
    is_open = is_kept & ~is_held_out[: len(source)]
    members = np.flatnonzero(is_open & (np.bincount(groups)[groups] > 1))
    best: dict[int, dict[Hashable, int]] = {}  # by group and label
    for index in members[duplicates.ranks[members].argsort()].tolist():
        best.setdefault(int(groups[index]), {}).setdefault(_label(source, index), index)
    is_kept[members] = False
    conflicts = []
    for by_label in best.values():
        # A copy without a label says nothing that a labelled one does not.
        chosen = [index for label, index in by_label.items() if label or len(by_label) == 1]
        is_kept[chosen] = True
        if len(chosen) > 1:
            conflicts.append(chosen)
    if conflicts:
        first, second = map(source.name, conflicts[0][:2])
        log.warning(
            f"In {len(conflicts):,} of the groups the copies differ in their labels or masks, as "
            f"{first} and {second} do. keep.csv has one of each, so check which is right."
        )
    return np.flatnonzero(is_kept)


def _label(source: Source, index: int) -> tuple[Hashable, ...]:
    """All that is known of an image's class and targets, which is empty if nothing is."""
    label = () if source.label(index) == NO_LABEL else (source.label(index),)
    targets = source.targets and source.targets.take(np.array([index]))
    if not targets:
        return label
    if isinstance(targets, Masks):
        return (*label, _outline(targets)) if targets.known[0] else label
    if isinstance(targets, Boxes):
        rows = targets.rows()
        boxes = targets.classes[rows].tobytes(), targets.corners[rows].tobytes()
        return (*label, boxes) if targets.known[0] else label
    is_blank = not targets.known[0] and not (targets.values >= 0).any()
    return label if is_blank else (*label, targets.values.tobytes())


def _outline(masks: Masks) -> Hashable:
    """The values of the first mask, and where they lie at any size."""
    try:
        values = masks.read(0)
    except UnreadableImage:
        return masks.name(0)
    places = (np.arange(_MASK_CELLS) + 0.5) / _MASK_CELLS
    rows, columns = ((places * side).astype(int) for side in values.shape[:2])
    return np.unique(values).tobytes(), values[rows][:, columns].tobytes()
