"""A collection's description in two or three lines, with its counts."""

import numpy as np

from solo.data.infer.description import Part, some
from solo.data.sources.base import NO_GROUP, Source
from solo.data.sources.splits import split_names
from solo.data.sources.targets import Boxes, Masks, MultiLabels, Numbers
from solo.terminal import printable

__all__ = ["summary"]


def summary(source: Source, key: str, reads_labels: bool = True) -> list[str]:
    """The images and their splits; the labels, masks and groups; and any notes.

    Args:
        source: the collection, or one split of it.
        key: what the user calls it, such as `--train` or `data.train_path`.
        reads_labels: false if the collection was opened without its labels.
    """
    about = source.description
    first = f"{key}: {_count(len(source), 'image')}{_from(about.images)}."
    if source.splits and (names := split_names(source)):
        counts = np.bincount(source.splits.codes).tolist()
        sizes = dict(zip(source.splits.values, counts, strict=False))
        listed = some((f"{name} ({sizes[name]:,})" for name in names), 4)
        first += f" Splits{_from(about.splits)}: {listed}."
    advice = [part.advice for _, part in about.parts() if part.advice]
    targets = _targets(source, "No labels." if reads_labels else "Labels, if any, are not read.")
    lines = [first, "  " + " ".join(targets), "  " + " ".join([*about.notes, *advice])]
    return [printable(line) for line in lines if line.strip()]


def _targets(source: Source, without: str) -> list[str]:
    about = source.description
    targets = source.targets
    sentences = []
    if source.classes:
        count = _count(len(source.classes), "class", "classes")
        sentences.append(f"{count}{_from(about.labels)}: {some(source.classes)}.")
    if isinstance(targets, Numbers):
        sentences.append(f"Numbers{_from(about.labels)}.")
    if isinstance(targets, MultiLabels):
        sentences.append(f"Sets of labels{_from(about.labels)}: {some(targets.names)}.")
    if isinstance(targets, Masks):
        sentences.append(f"{_count(int(targets.known.sum()), 'mask')}{_from(about.masks)}.")
        if targets.stated_values:
            sentences.append(f"Their values are {targets.stated_values}.")
    if isinstance(targets, Boxes):
        boxes = _count(int(targets.counts.sum()), "box", "boxes")
        images = _count(int(targets.known.sum()), "image")
        sentences.append(f"{boxes} on {images}{_from(about.boxes)}: {some(targets.names)}.")
    sentences = sentences or [without]
    if source.groups is not None:
        groups = len(np.unique(source.groups[source.groups != NO_GROUP]))
        sentences.append(f"{_count(groups, 'group')}{_from(about.groups)}.")
    return sentences


def _from(part: Part | None) -> str:
    return f" from {part.text}" if part else ""


def _count(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"
