"""From `--train` and `--val` to the labelled images of a task."""

from collections.abc import Sequence

from solo.data.inputs import Images, training_images, validation_images
from solo.data.labelled import (
    KINDS,
    kind_of,
    match_names,
    prefer,
    refuse_classes_without_masks,
    with_targets,
)
from solo.data.sources.base import Source
from solo.data.sources.options import ReadOptions
from solo.data.sources.targets import Boxes
from solo.data.sources.text import Coded
from solo.data.sources.unused import refuse_unused
from solo.errors import ConfigError, DataError
from solo.evaluation.tasks import TASKS, DownstreamTask


def open_task(
    train: Images, val: Images, name: str | None, reading: ReadOptions, ignored: Sequence[int]
) -> tuple[type[DownstreamTask], Source, Source]:
    """The kind of task, and the images of each side that have a target."""
    if name == "detection":
        raise _no_probe_for_boxes()
    if name is not None and name not in TASKS:
        raise ConfigError(f"--task must be one of {', '.join(TASKS)}, detection, not {name}.")
    if name:
        reading = reading.for_targets(TASKS[name].targets)
    training = training_images(train, reading)
    if name:
        prefer(training, TASKS[name].targets)
    elif _has_only_boxes(training, train, reading):
        raise _no_probe_for_boxes()
    kind = kind_of(training, "--train")
    reading = reading.for_targets(kind)  # a few rows may not show what the whole column is
    validation = validation_images(val, reading)
    refuse_unused(reading, training, validation)
    prefer(validation, kind)
    task = TASKS[name] if name else next(each for each in TASKS.values() if each.targets == kind)
    for key, source in (("--train", training), ("--val", validation)):
        if kind_of(source, key) != task.targets:
            raise DataError(
                f"The task {task.name} needs {task.targets}, but {key} has {kind_of(source, key)}."
            )
    if kind != "masks":
        drop_classes([training, validation], ignored)
    match_names(training, validation, "--train", "--val")
    if task.targets == "masks" and reading.empty_labels == "auto":
        refuse_classes_without_masks(training, "--train")
        refuse_classes_without_masks(validation, "--val")
    return task, with_targets(training, "--train"), with_targets(validation, "--val")


def open_validation(val: Images, task: str, reading: ReadOptions, ignored: Sequence[int]) -> Source:
    """The images that have a target for a predictor of this task."""
    kind = KINDS[task]
    reading = reading.for_targets(kind)
    source = validation_images(val, reading)
    refuse_unused(reading, source)
    prefer(source, kind)
    if (found := kind_of(source, "--val")) != kind:
        raise DataError(f"A predictor for {task} is scored on {kind}, but --val has {found}.")
    if kind != "masks":
        drop_classes([source], ignored)
    elif reading.empty_labels == "auto":
        refuse_classes_without_masks(source, "--val")
    return with_targets(source, "--val")


def drop_classes(sources: Sequence[Source], ignored: Sequence[int]) -> None:
    """The images of the classes that `--ignore-label` names lose their labels."""
    if not ignored:
        return
    if not any(name.lstrip("-").isdecimal() for source in sources for name in source.classes):
        raise ConfigError("--ignore-label needs masks, or classes that are named by numbers.")
    for source in sources:
        codes, names = source.class_names()
        source.label_by(Coded(codes, ["" if n in map(str, ignored) else n for n in names]))


def _has_only_boxes(source: Source, images: Images, reading: ReadOptions) -> bool:
    """Annotations are read only on request, or where the images have no other labels."""
    if not source.targets and len(source.classes) < 2:
        source = training_images(images, reading.for_targets("auto"))
    return isinstance(source.targets, Boxes)


def _no_probe_for_boxes() -> ConfigError:
    return ConfigError(
        "No linear probe finds boxes. Train a detector with `solo finetune backbone.weights=MODEL "
        "data.train_path=... data.val_path=...`, and compare such runs with `solo evaluate A B "
        "--val IMAGES`. To probe on polygons, add --task segmentation."
    )
