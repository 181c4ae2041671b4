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


def refuse_pack_without_boxes(source: Source, kind: str, key: str) -> None:
    """Fine-tuning must not take a pack's classes in place of the boxes that it did not keep.

    `kind` is that of the targets which the task needs, or `auto`.
    """
    part = source.description.boxes
    needs_them = kind == "boxes" or (
        kind in ("auto", "masks") and not isinstance(source.targets, Masks)
    )
    if part and part.origin == "pack" and needs_them:
        raise DataError(
            f"{key} is a pack of images with boxes or polygons, which a pack does not keep. "
            "Fine-tune on the collection that it was made from or, to learn the images' own "
            "labels, name the task, as in task=classes."
        )


def match_names(train: Source, val: Source, train_key: str, val_key: str) -> None:
    """Classes and labels are matched by name. Both sides get those of either."""
    ours = train.targets
    theirs = val.targets
    if isinstance(ours, MultiLabels | Boxes) and isinstance(theirs, MultiLabels | Boxes):
        known, asked = _names_in_use(ours), _names_in_use(theirs)
        _refuse_other_spellings(known, asked, train_key, val_key)
        if isinstance(ours, Boxes) and known and asked and set(known).isdisjoint(asked):
            raise DataError(
                f"{train_key} has boxes of {some(known)}, and {val_key} of {some(asked)}, so they "
                "have no class in common. Classes are matched by name. For YOLO's text files, put "
                "a classes.txt beside those of each."
            )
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


def _names_in_use(targets: MultiLabels | Boxes) -> list[str]:
    """The splits of one collection share their list of names, whichever boxes each has."""
    if isinstance(targets, MultiLabels):
        return targets.names
    return [targets.names[number] for number in np.unique(targets.classes[targets.rows()])]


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
