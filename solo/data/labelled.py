"""Giving training and validation images the same kind of targets, under the same names."""

import numpy as np

from solo.batch import NO_LABEL
from solo.data.infer.description import some
from solo.data.sources.base import Source, Subset, in_order
from solo.data.sources.options import option
from solo.data.sources.targets import Boxes, Masks, MultiLabels, Numbers
from solo.data.sources.torch_datasets import TorchImages
from solo.errors import ConfigError, DataError, log

# The kind of targets that each task reads.
KINDS = {
    "classes": "classes",
    "multilabel": "multilabel",
    "regression": "numbers",
    "segmentation": "masks",
    "detection": "boxes",
}


def prefer(source: Source, kind: str) -> None:
    """Images may have a class beside a mask or boxes, and boxes may have polygons."""
    if kind == "classes" and isinstance(source.targets, Masks | Boxes) and source.labelled:
        source.targets = None
    elif kind == "masks" and isinstance(source.targets, Boxes):
        source.targets = source.targets.as_masks() or source.targets


def kind_of(source: Source, key: str) -> str:
    if source.targets:
        return source.targets.kind
    if isinstance(source, TorchImages) and not source.labelled:
        raise DataError(
            f"The Dataset for {key} gives no classes, which are the only targets that solo takes "
            "from one. For others, give the images as files, with a table, masks or annotations."
        )
    if not source.labelled:
        raise DataError(
            f"{key} has no labels. Give a folder with a folder for each class, a folder with "
            "images/ and masks/, a table with a column of labels (--label-column), or annotations "
            "of boxes (--boxes)."
        )
    return "classes"


def match_names(train: Source, val: Source, train_key: str, val_key: str) -> None:
    """Classes and labels are matched by name. Both sides get those of either."""
    ours = train.targets
    theirs = val.targets
    if isinstance(ours, MultiLabels | Boxes) and isinstance(theirs, MultiLabels | Boxes):
        _refuse_other_spellings(ours.names, theirs.names, train_key, val_key)
        names = list(dict.fromkeys([*ours.names, *theirs.names]))
        train.targets = ours.with_names(names)
        val.targets = theirs.with_names(names)
    elif isinstance(ours, Numbers) and isinstance(theirs, Numbers):
        if len(ours.names) != len(theirs.names):
            raise DataError(
                f"{train_key} has the targets {some(ours.names)}, and {val_key} "
                f"{some(theirs.names)}."
            )
        if sorted(ours.names) == sorted(theirs.names):
            val.targets = Numbers(
                ours.names, theirs.values[:, [*map(theirs.names.index, ours.names)]]
            )
    elif ours is None:
        _refuse_other_spellings(train.classes, val.classes, train_key, val_key)
        classes = in_order({*train.classes, *val.classes})
        for source in (train, val):
            source.labels = source.labels_in(classes)
            source.classes = classes


def _refuse_other_spellings(train: list[str], val: list[str], train_key: str, val_key: str) -> None:
    """`Cat` among the validation labels would never be predicted by a probe that learned `cat`."""
    known = {name.casefold(): name for name in train if len(name) > 1}
    for name in sorted(set(val) - set(train)):
        if name.casefold() in known:
            raise DataError(
                f"{val_key} has the label {name!r}, and {train_key} {known[name.casefold()]!r}. "
                "Labels are matched by name, so spell them alike."
            )


def refuse_classes_without_masks(source: Source, key: str) -> None:
    """To leave out all images without an object would hide the false alarms on them."""
    assert source.targets
    lacking = np.setdiff1d(source.labels, [NO_LABEL, *source.labels[source.targets.known]])
    if len(lacking):
        names = some(source.classes[label] for label in lacking)
        raise ConfigError(
            f"{key}: no image of {names} has a mask. Set {option('empty_labels')} to absent if "
            "they show no object, or to unknown to leave them out."
        )


def with_targets(source: Source, key: str) -> Source:
    known = source.targets.known if source.targets else source.labels != NO_LABEL
    if known.sum() < 2:
        raise DataError(f"{key} has {known.sum()} images with a label, and needs two or more.")
    if not known.all():
        example = source.name(int(known.argmin()))
        log.warning(f"{(~known).sum()} images of {key} have no label, such as {example}.")
    return Subset(source, np.flatnonzero(known))
