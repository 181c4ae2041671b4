"""What a run's summary says of one validation, beside its accuracies."""

from typing import Any

import numpy as np

from solo.batch import NO_LABEL
from solo.data.groups import with_likely_groups
from solo.data.sources.base import Source
from solo.eval.balance import guessing, is_uneven
from solo.eval.intervals import paired_change

# A validation's outcomes are one character for each image, which a checkpoint can hold.
UNSCORED, WRONG, RIGHT = b"-01"


def outcomes(size: int, scored: np.ndarray, hits: np.ndarray) -> str:
    """Of `size` images, from the positions of the `scored` ones and whether each was right."""
    marks = np.full(size, UNSCORED, np.uint8)
    marks[scored] = np.where(hits, RIGHT, WRONG)
    return marks.tobytes().decode()


def scorecard(val: Source, now: str, before: str = "") -> dict[str, Any]:
    """The images that were scored, what guessing gives on them, and how far kNN has moved.

    Args:
        val: the validation images.
        now: their `outcomes` in this validation.
        before: their `outcomes` before training, if that was measured.
    """
    last, first = (np.frombuffer(text.encode(), np.uint8) for text in (now, before))
    scored = last != UNSCORED
    labels = val.labels[scored]
    card: dict[str, Any] = {
        "val_images": int(scored.sum()),
        "skipped_val_images": int((val.labels != NO_LABEL).sum() - scored.sum()),
    }
    if not val.classes:  # the images have other targets
        return card
    majority, chance = guessing(labels)
    card |= {
        "val_majority_acc1": majority,
        "val_chance_balanced_acc": chance,
        "val_is_uneven": is_uneven(np.bincount(labels)),
    }
    if len(first) == len(last) and (both := scored & (first != UNSCORED)).any():
        change = paired_change(
            first[both] == RIGHT,
            last[both] == RIGHT,
            groups=with_likely_groups(val).group_numbers()[both],
            classes=val.labels[both] if card["val_is_uneven"] else None,
        )
        card["val_knn_change"] = {name: 100 * float(v) for name, v in vars(change).items()}
    return card
