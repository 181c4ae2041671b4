"""Which images are good, and which kind of defect each of the others has."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from solo.batch import NO_LABEL
from solo.data.infer.description import some
from solo.data.sources.base import Source
from solo.data.sources.options import option
from solo.data.sources.targets import Boxes, Masks
from solo.data.sources.text import composed
from solo.errors import ConfigError, DataError, did_you_mean
from solo.evaluation.anomaly.masks import DefectMasks

GOOD = "good"
_ANY_DEFECT = "defective"
_FAULT = "(defects?|defective|anomaly|anomalies|anomalous|fault|faults|faulty|damaged?)"
_GOOD_NAME = re.compile(
    rf"good|ok|okay|normal|nominal|healthy|pass|passed|intact|flawless|(non?|not|un){_FAULT}"
    rf"|{_FAULT}free"
)
_BAD_NAME = re.compile(rf"bad|ng|nok|notok|abnormal|fail|failed|reject|rejects|{_FAULT}")


class Truth(NamedTuple):
    """Of each image of a source. One that is neither good nor defective has no label."""

    is_good: np.ndarray
    is_defective: np.ndarray
    kinds: np.ndarray  # the name of its class

    def take(self, rows: np.ndarray) -> "Truth":
        return Truth(*(column[rows] for column in self))


def good_classes(sides: dict[str, Source], stated: Sequence[str]) -> set[str]:
    """The names of the classes without defects. `sides` has --train, and perhaps --val."""
    each = {key: _classes(source) for key, source in sides.items()}
    known = sorted({name for names in each.values() for name in names})
    good = {composed(str(name)) for name in stated}
    for name in sorted(good.difference(known)):
        has = f"classes are {some(known, 8)}" if known else "images have no classes"
        raise ConfigError(f"--good-label is {name}, but the {has}.{did_you_mean(name, known)}")
    if len(each["--train"]) == 1:  # then it is good, unless a name or the user says otherwise
        [only] = each["--train"]
        scored = each.get("--val", [])
        has_rival = stated or any(_is_named(_GOOD_NAME, name) for name in scored)
        if not (_is_named(_BAD_NAME, only) or (has_rival and only in scored)):
            good.add(only)
    for key, names in each.items():
        alike = {name for name in names if _is_named(_GOOD_NAME, name) and not stated}
        if len({_plain(name) for name in alike}) == 1:
            good |= alike
        found = good.intersection(names)
        if not names or (found and alike <= found):
            continue
        if stated:
            raise ConfigError(
                f"{key} has no image of {some(stated)}, only of {some(names, 8)}. Repeat "
                "--good-label for each class without defects."
            )
        by_masks = " To go by the masks alone, add --label-type none." * bool(sides[key].targets)
        raise ConfigError(
            f"{key} has the classes {some(names, 8)}. Say which has no defects with --good-label "
            f"NAME, which may be repeated.{by_masks}"
        )
    return good


def _classes(source: Source) -> list[str]:
    return [source.classes[label] for label in np.unique(source.labels) if label != NO_LABEL]


def _plain(name: str) -> str:
    return re.sub(r"[\W\d_]", "", name).casefold()


def _is_named(pattern: re.Pattern[str], name: str) -> bool:
    return bool(pattern.fullmatch(_plain(name)))


def truth_of(source: Source, key: str, good: set[str], unmasked_are_unknown: bool) -> Truth:
    """By the classes, or else by masks or boxes. Images without any of those are taken as good."""
    targets = source.targets
    if source.labelled:
        kinds = np.array([*source.classes, ""])[source.labels]
        is_good = np.isin(kinds, list(good))
        return Truth(is_good, ~is_good & (source.labels != NO_LABEL), kinds)
    if targets is None:
        known, is_defective = np.ones(len(source), bool), np.zeros(len(source), bool)
    elif isinstance(targets, Boxes):
        known, is_defective = targets.known, targets.counts > 0
    elif isinstance(targets, Masks):
        known, is_defective = targets.known, DefectMasks(source, key).show_defects()
        if not known.all() and not unmasked_are_unknown:
            if (known & ~is_defective).any():
                raise ConfigError(
                    f"{key} has good images with an empty mask, and {(~known).sum()} images with "
                    f"none, such as {source.name(int(known.argmin()))}. Set "
                    f"{option('empty_labels')} to absent if those are good, or else to unknown."
                )
            known = np.ones(len(source), bool)  # only the defects have been drawn
    else:
        raise DataError(
            f"--task anomaly needs classes or masks, but {key} has {targets.kind}. Name a column "
            "of classes with --label-column, or add --label-type classes."
        )
    return Truth(known & ~is_defective, is_defective, np.where(is_defective, _ANY_DEFECT, GOOD))
