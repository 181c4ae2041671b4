"""From --train and --val to three sets of images: for the bank, the threshold and the score.

No part is in two of them. A part is a group, or an image with its copies and near-duplicates.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from solo import rng, storage
from solo.data.groups import with_likely_groups
from solo.data.guard import Guard, check_readable
from solo.data.infer.description import some
from solo.data.infer.patterns import NO_MASKS
from solo.data.inputs import Images, open_any, places_of, training_images, validation_images
from solo.data.provenance import TrainedOn
from solo.data.sources import external_masks, identity
from solo.data.sources.base import Source, Subset
from solo.data.sources.locate import holds_splits
from solo.data.sources.options import NO_COLUMN, ReadOptions
from solo.data.sources.splits import TEST, TRAIN, VAL, choose_split
from solo.data.sources.unused import refuse_unused
from solo.errors import ConfigError, DataError
from solo.evaluation.anomaly import threshold
from solo.evaluation.anomaly.labels import Truth, good_classes, truth_of
from solo.evaluation.anomaly.near_duplicates import Glance, glance_at, joined, near_duplicates

_SCORED_SHARE = 0.3  # of the good parts, in a collection that has no split
_MVTEC_MASKS = "ground_truth"
_NOT_ALIKE = f"If they all show different parts, set --group-column {NO_COLUMN}."

_Search = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # as `near_duplicates`


class Side(NamedTuple):
    """Some readable images, with what is known of each."""

    source: Source
    truth: Truth
    glance: Glance
    parts: np.ndarray  # equal numbers for the images of one part

    def take(self, chosen: np.ndarray) -> "Side":
        rows = np.flatnonzero(chosen)
        source = Subset(self.source, rows)
        return Side(source, self.truth.take(rows), self.glance.take(rows), self.parts[rows])

    @property
    def part_count(self) -> int:
        return len(np.unique(self.parts))


@dataclass
class AnomalyImages:
    bank: Side
    held_out: Side
    val: Side | None  # None if there are only good images
    false_alarms: float  # as asked, unless too few images are held out for that
    good_classes: list[str]
    notes: list[str]  # on how the images were divided
    skipped: dict[str, int]  # the unreadable images of each option
    data: dict[str, Any]  # how each side was read


def open_anomaly_images(
    train: Images,
    val: Images | None,
    reading: ReadOptions,
    good_labels: Sequence[str],
    false_alarms: float | None,
    max_skipped: float,
    seen: dict[str, TrainedOn],
    guard: Guard,
) -> AnomalyImages:
    """`seen` has what each model was trained on. All that is amiss goes to the guard's warnings."""
    sources = _opened(train, val, reading)
    refuse_unused(reading, *sources.values())
    data = {key[2:]: source.description.as_json() for key, source in sources.items()}
    good = good_classes(sources, good_labels)
    is_unknown = reading.empty_labels == "unknown"
    truths = {key: truth_of(source, key, good, is_unknown) for key, source in sources.items()}
    notes = [f"Taken to have no defects: {some(sorted(good))}."] if good and not good_labels else []
    skipped = {}
    sides = {}
    for key, source in sources.items():
        truth = truths[key]
        used = truth.is_good | truth.is_defective
        if not used.all():
            example = source.name(int(used.argmin()))
            guard.warn(f"{(~used).sum()} images of {key} have no label, such as {example}.")
        if key == "--train" and "--val" in sources and truth.is_defective.any():
            used = truth.is_good
            notes.append(
                f"Only the {used.sum()} good images of --train are used, and not the "
                f"{truth.is_defective.sum()} of {some(np.unique(truth.kinds[truth.is_defective]))}."
            )
        sides[key] = _readable(source, truth, used, key, max_skipped)
        skipped[key] = int(used.sum()) - len(sides[key].source)
    scored: Side | None
    search = _no_pairs if reading.group_column == NO_COLUMN else near_duplicates
    if "--val" in sides:
        training, scored = _kept_apart(sides["--train"], sides["--val"], seen, guard, search)
    else:
        training, scored = _split(sides["--train"], val is not None, notes, search)
        scored = scored and _unseen(training, scored, seen, guard)
    if scored and not (scored.truth.is_good.any() and scored.truth.is_defective.any()):
        lacking = "defective" if scored.truth.is_good.any() else "good"
        raise DataError(
            f"--val has no {lacking} image, and an AUROC needs both. Give it classes such as good/ "
            "and scratch/, or masks; or leave out --val to get a predictor without a score."
        )
    is_held, rate = _held_out(training, false_alarms, guard)
    held_out = training.take(is_held)
    _warn_if_trained_on(held_out.source, seen, guard)
    bank = training.take(~is_held)
    return AnomalyImages(bank, held_out, scored, rate, sorted(good), notes, skipped, data)


def _opened(train: Images, val: Images | None, reading: ReadOptions) -> dict[str, Source]:
    """Without --val, if --train is all there is and has no split for scoring."""
    places = [[*map(storage.absolute, places_of(images))] for images in (train, val)]
    if val is None or val is train or (places[0] and places[0] == places[1]):
        whole = open_any(train, "--train", replace(reading, split=None))
        training = choose_split(whole, reading.split, [TRAIN], "--train")
        if not (holds_splits(whole) or reading.val_split):
            return {"--train": training}
        validation = choose_split(whole, reading.val_split, [VAL, TEST], "--train", "val_split")
    else:
        training, validation = _good_side(train, reading), validation_images(val, reading)
    given = places[1] or places[0]
    if not (validation.targets or reading.masks or reading.mask_values) and len(given) == 1:
        home = os.path.dirname(given[0])
        if storage.is_folder(given[0]) and storage.is_folder(os.path.join(home, _MVTEC_MASKS)):
            external_masks.attach_stated(validation, f"{_MVTEC_MASKS}/", [home], "--val")
    states_masks = reading.masks not in (None, NO_MASKS) or reading.mask_values
    if states_masks and not validation.targets:
        raise ConfigError(
            "--masks or --mask-values is set, but no masks of --val are found. Give --masks a "
            "folder such as masks/, or a name such as '*_mask.png'."
        )
    return {"--train": training, "--val": validation}


def _good_side(train: Images, reading: ReadOptions) -> Source:
    """Good images need no masks, so the options on those may be for --val alone."""
    try:
        return training_images(train, reading)
    except ConfigError:
        if not (reading.masks or reading.mask_values):
            raise
        return training_images(train, replace(reading, masks=None, mask_values=None))


def _readable(source: Source, truth: Truth, used: np.ndarray, key: str, limit: float) -> Side:
    rows = np.flatnonzero(used)
    if not len(rows):
        raise DataError(f"{key} has no good image. Name their class with --good-label.")
    images = Subset(source, rows)
    glance = glance_at(images, key)
    is_readable = np.asarray(glance.shapes.all(1))
    check_readable(key, int(is_readable.sum()), len(rows), limit, "--max-skipped")
    if not is_readable.any():
        raise DataError(f"{key}: no image can be read. `solo check` says why.")
    parts = identity.units(with_likely_groups(images))
    return Side(images, truth.take(rows), glance, parts).take(is_readable)


def _among(side: Side, source: Source) -> np.ndarray:
    """Which images of `side` the guard has left in `source`, as a subset of a subset or so."""
    rows = np.arange(len(source))
    while source is not side.source:
        assert isinstance(source, Subset)
        rows = source.indexes[rows]
        source = source.whole
    return np.isin(np.arange(len(source)), rows)


def _unseen(train: Side, val: Side, seen: dict[str, TrainedOn], guard: Guard) -> Side:
    for name, images in seen.items():
        val = val.take(_among(val, guard.unseen(train.source, val.source, name, images)))
    return val


def _no_pairs(slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.zeros((0, 2), np.int64), np.zeros((0, 2), np.int64)


def _kept_apart(
    train: Side, val: Side, seen: dict[str, TrainedOn], guard: Guard, search: _Search
) -> tuple[Side, Side]:
    """The user's own split, without the training images that would leak into it."""
    val = _unseen(train, val, seen, guard)
    train = train.take(_among(train, guard.separated(train.source, val.source)))
    count = len(train.source)
    clear, likely = search(np.concatenate([train.glance.slopes, val.glance.slopes]))
    train = train._replace(parts=joined(train.parts, likely[(likely < count).all(1)]))
    val = val._replace(parts=joined(val.parts, likely[(likely >= count).all(1)] - count))
    ours, theirs = (clear[(clear[:, 0] < count) & (clear[:, 1] >= count)] - [0, count]).T
    ours, theirs = ours[val.truth.is_good[theirs]], theirs[val.truth.is_good[theirs]]
    if not len(ours):
        return train, val
    leaking = np.isin(train.parts, train.parts[ours])
    found = (
        f"{len(np.unique(theirs))} good images in --val have a near-duplicate in --train, as "
        f"{val.source.name(int(theirs[0]))} has in {train.source.name(int(ours[0]))}."
    )
    if len(np.unique(train.parts[~leaking])) < 2:
        raise DataError(
            f"{found} Without those, too little is left. Keep each part's images on one side, or "
            f"give all images as --train and no --val. {_NOT_ALIKE}"
        )
    guard.warn(f"{found} So {leaking.sum()} training images are left out. {_NOT_ALIKE}")
    return train.take(~leaking), val


def _split(
    whole: Side, needs_score: bool, notes: list[str], search: _Search
) -> tuple[Side, Side | None]:
    """All defective images are scored, and some of the good parts."""
    whole = whole._replace(parts=joined(whole.parts, search(whole.glance.slopes)[1]))
    if not whole.truth.is_defective.any():
        if needs_score:
            raise DataError(
                "--val is the same as --train, and has no defective image. Leave out --val to get "
                "a predictor without a score."
            )
        return whole, None
    is_scored = np.isin(whole.parts, whole.parts[whole.truth.is_defective])
    free = whole.parts[~is_scored]
    count = max(round(_SCORED_SHARE * len(np.unique(free))), 1)
    is_scored |= np.isin(whole.parts, _drawn(free, count, "scored"))
    notes.append(
        f"The collection has no split, so its {whole.truth.is_defective.sum()} defective images "
        f"and {(is_scored & whole.truth.is_good).sum()} of the good ones are scored. Groups, "
        "copies and near-duplicates stay together."
    )
    return whole.take(~is_scored), whole.take(is_scored)


def _drawn(parts: np.ndarray, count: int, purpose: str) -> np.ndarray:
    distinct = np.unique(parts)
    return distinct[rng.permutation(rng.key("anomaly", purpose), len(distinct))[:count]]


def _held_out(train: Side, asked: float | None, guard: Guard) -> tuple[np.ndarray, float]:
    """Which images set the threshold, and the rate of false alarms to which they can keep."""
    rate = threshold.DEFAULT_FALSE_ALARMS if asked is None else asked
    has = f"--train has {train.part_count} good images"
    if train.part_count < len(train.source):
        has += f" ({len(train.source)} with their groups, copies and near-duplicates)"
    if train.part_count < 2:
        raise DataError(f"{has}, and needs two or more: for the bank, and for the threshold.")
    count = threshold.parts_to_hold_out(train.part_count, rate)
    if count < (needed := threshold.parts_needed(rate)):
        lack = (
            f"{has}, too few for a threshold with {100 * rate:.3g}% false alarms, which takes "
            f"{2 * needed}."
        )
        rate = 1 / (count + 1)
        if asked is not None:
            least = np.ceil(1000 * rate) / 1000
            raise ConfigError(f"{lack} Add images, or set --false-alarms to {least:g} or more.")
        guard.warn(f"{lack} Expect up to {100 * rate:.3g}%.")
    return np.isin(train.parts, _drawn(train.parts, count, "held out")), rate


def _warn_if_trained_on(held_out: Source, seen: dict[str, TrainedOn], guard: Guard) -> None:
    for name, images in seen.items():
        known = np.union1d(images.labelled, images.unlabelled)
        if (
            len(known)
            and np.isin(identity.digests(held_out, np.arange(len(held_out))), known).any()
        ):
            guard.warn(
                f"{name} was trained on images that set its threshold, so new images may give more "
                "false alarms than stated."
            )
