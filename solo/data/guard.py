"""The guard before every score.

No score may rest on an image, or a group, that its classifier was fitted on or whose label its
backbone saw. Nor may it rest on the few images that are left when most cannot be read.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from solo.batch import NO_LABEL
from solo.data.groups import find_group_leak, with_likely_groups
from solo.data.infer.description import some
from solo.data.sources import identity
from solo.data.sources.base import NO_GROUP, Source, Subset
from solo.errors import ConfigError, DataError, log

if TYPE_CHECKING:  # it imports the backbones, which a loader's workers can do without
    from solo.data.provenance import TrainedOn

MAX_SKIPPED = 0.1  # the default of --max-skipped, as of data.max_skipped
_MOST_LEFT_OUT = 0.5  # of the validation images; the rest would be another set than was asked for


@dataclass
class Guard:
    """The checks of one pair of training and validation images.

    Args:
        train_key: what messages call the training images, such as `--train`.
        val_key: what they call the validation images.
        by_pixels: as for `identity.copies_between`.
        warnings: what it has found, and has logged. Each output that has a score repeats them.
    """

    train_key: str = "--train"
    val_key: str = "--val"
    by_pixels: bool | None = None
    warnings: list[str] = field(default_factory=list)

    def warn(self, text: str) -> None:
        self.warnings.append(text)
        log.warning(text)

    def separated(self, train: Source, val: Source) -> Source:
        """As `without_shared`, and then as `check_groups`."""
        train = self.without_shared(train, val)
        self.check_groups(train, val)
        return train

    def check_groups(self, train: Source, val: Source) -> None:
        """Refuse sides that share a group which nobody has stated, or of which one has none."""
        if leak := find_group_leak(train, val, self.train_key, self.val_key):
            raise leak.refusal()

    def without_shared(self, train: Source, val: Source) -> Source:
        """`train` without the validation images, their copies and the members of their groups."""
        copies, shared = identity.shared_rows(train, val, self.by_pixels)
        leaving = _in_groups(train, np.union1d(val.group_ids, train.group_ids[copies]))
        leaving[copies] = True
        if not leaving.any():
            return train
        if train.groups is not None:
            shared |= _in_groups(val, train.groups)
        how = "are also in" if leaving.sum() == len(copies) else "share a group or a file with"
        found = (
            f"{shared.sum()} of the {len(val)} validation images in {self.val_key} {how} "
            f"{self.train_key}, such as {val.name(int(shared.argmax()))}."
        )
        kept = Subset(train, np.flatnonzero(~leaving))
        lost = (_class_names(train) - _class_names(kept)) & set(val.classes)
        if lost or len(kept) < 2:
            what = f"no image of {some(sorted(lost))}" if lost and len(kept) else "nothing"
            raise DataError(
                f"{found} Without those, {what} is left to train on. Give separate images, or "
                "split them with a column `split`, or in a run with data.val_fraction."
            )
        self.warn(f"{found} So {leaving.sum()} training images are left out.")
        return kept

    def pool(self, train: Source, val: Source) -> Source:
        """`train`, which has no labels and so may keep validation images. It says if it does."""
        count = identity.shared_rows(train, val)[1].sum()
        if count:
            self._warn_of_unlabelled("This run is", count, val)
        return train

    def unseen(
        self, train: Source, val: Source, model: str, seen: "TrainedOn", held_out: bool = False
    ) -> Source:
        """`val` without the images and groups whose labels `model` has learned from.

        With `held_out`, its run split one collection, so most of `val` may be such images.
        """
        if seen.has_unlisted_labels:
            self.warn(
                f"{model} has learned from labels, but does not list of which images. If any are "
                f"in {self.val_key}, its scores are too high."
            )
        if not (len(seen.labelled) or len(seen.unlabelled) or len(seen.chosen_on)):
            return val
        digests = identity.digests(val, np.arange(len(val)))
        leaked = np.isin(digests, seen.labelled)
        if chose := np.isin(digests, seen.chosen_on).sum():
            self.warn(
                f"The labels of {chose} of the {len(val)} validation images in {self.val_key} "
                f"chose the mix of {model}'s weights, so its scores are a little too high."
            )
        if len(seen.labelled):
            in_train = np.isin(identity.digests(train, np.arange(len(train))), seen.labelled)
            if in_train.any():  # the list knows bytes, and a copy may have others
                seen_train = Subset(train, np.flatnonzero(in_train))
                leaked |= identity.copies_between(seen_train, val, self.by_pixels)[1] >= 0
            leaked |= self._in_seen_groups(val, model, seen, leaked, bool(in_train.any()))
        if (unlabelled := np.isin(digests, seen.unlabelled) & ~leaked).any():
            count = f"at least {unlabelled.sum()}" if seen.is_sample else unlabelled.sum()
            self._warn_of_unlabelled(f"{model} was", count, val)
        if not leaked.any():
            return val
        found = (
            f"{model} has learned from the labels of {leaked.sum()} of the {len(val)} validation "
            f"images in {self.val_key}, or of their groups, such as "
            f"{val.name(int(leaked.argmax()))}."
        )
        if (~leaked).sum() < 2 if held_out else leaked.mean() > _MOST_LEFT_OUT:
            raise DataError(f"{found} Validate on images that it was not trained on.")
        self.warn(f"{found} Those are not scored.")
        return Subset(val, np.flatnonzero(~leaked))

    def _warn_of_unlabelled(self, subject: str, count: object, val: Source) -> None:
        self.warn(
            f"{subject} trained on {count} of the {len(val)} validation images in {self.val_key}, "
            "without their labels. Scores on new images may be lower."
        )

    def _in_seen_groups(
        self, val: Source, model: str, seen: "TrainedOn", leaked: np.ndarray, saw_train: bool
    ) -> np.ndarray:
        """Any collection may have a patient 1, so ids count only where an image is shared too."""
        val = with_likely_groups(val)
        by_id = _in_groups(val, seen.groups)
        by_image = _in_groups(val, val.group_ids[leaked])
        if leaked.any() or saw_train:
            return by_id | by_image
        if by_id.any():
            self.warn(
                f"{by_id.sum()} images in {self.val_key} have a group of the same name as one "
                f"whose labels {model} has learned from. If it is the same, scores are too high."
            )
        return by_image


def check_max_skipped(share: float) -> None:
    if not 0 <= share <= 1:
        raise ConfigError(f"--max-skipped must be from 0 to 1, not {share}.")


def check_readable(key: str, readable: int, total: int, limit: float, setting: str) -> None:
    """Raise if more than the share `limit` of the images under `key` could not be read."""
    if total - readable > limit * total:
        raise DataError(
            f"{total - readable} of the {total} images in {key} cannot be read, over {setting} "
            f"({limit:g}), so a score would not stand for them. `solo check` lists them."
        )


def _in_groups(source: Source, groups: np.ndarray) -> np.ndarray:
    if source.groups is None:
        return np.zeros(len(source), bool)
    return np.isin(source.groups, np.setdiff1d(groups, [NO_GROUP]))


def _class_names(source: Source) -> set[str]:
    return {source.classes[label] for label in np.unique(source.labels) if label != NO_LABEL}
