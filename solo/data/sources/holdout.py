"""Holding out a part of the labelled images for validation."""

import numpy as np

from solo import rng
from solo.batch import NO_LABEL
from solo.data.sources.base import Source, Subset, share_of_each_class
from solo.data.sources.identity import units


def held_rows(whole: Source, share: float) -> np.ndarray:
    """The positions of `share` of each class that has two rows or more."""
    held = share_of_each_class(whole, share, "validation")
    labels = whole.labels[held]
    spare = np.bincount(whole.labels + 1)[labels + 1] > np.bincount(labels + 1)[labels + 1]
    return held[(labels != NO_LABEL) & spare]


def held_units(whole: Source, share: float, unit: np.ndarray | None = None) -> np.ndarray:
    """As `held_rows`, but copies of an image and members of a group are held out together.

    A unit counts towards the class of its first labelled image. `unit` is what
    `identity.units` gives, if that is known already.
    """
    unit = units(whole) if unit is None else unit
    if np.array_equal(unit, np.arange(len(whole))):
        return held_rows(whole, share)
    shuffled = rng.permutation(rng.key("validation"), len(whole))
    labelled = shuffled[whole.labels[shuffled] != NO_LABEL]
    if not len(labelled):
        return labelled
    representatives = np.sort(labelled[np.unique(unit[labelled], return_index=True)[1]])
    chosen = representatives[held_rows(Subset(whole, representatives), share)]
    return np.flatnonzero(np.isin(unit, unit[chosen]))


def parted(whole: Source, held: np.ndarray) -> tuple[Source, Source]:
    """The images to train on, and the `held` ones."""
    return Subset(whole, np.setdiff1d(np.arange(len(whole)), held)), Subset(whole, held)
