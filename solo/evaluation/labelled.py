"""From `--train` and `--val` to the labelled images of a task."""

from collections.abc import Sequence

from solo.data.inputs import Images, training_images, validation_images
from solo.data.labelled import (
    kind_of,
    match_names,
    prefer,
    refuse_classes_without_masks,
    with_targets,
)
from solo.data.sources.base import Source
from solo.data.sources.options import ReadOptions
from solo.data.sources.text import Coded
from solo.data.sources.unused import refuse_unused
from solo.errors import ConfigError, DataError
from solo.evaluation.tasks import TASKS, DownstreamTask


def open_task(
    train: Images, val: Images, name: str | None, reading: ReadOptions, ignored: Sequence[int]
) -> tuple[type[DownstreamTask], Source, Source]:
    """The kind of task, and the images of each side that have a target."""
    if name is not None and name not in TASKS:
        raise ConfigError(f"--task must be one of {', '.join(TASKS)}, not {name}.")
    if name:
        reading = reading.for_targets(TASKS[name].targets)
    training = training_images(train, reading)
    if name:
        prefer(training, TASKS[name].targets)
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
    if ignored and kind != "masks":
        if not any(name.lstrip("-").isdecimal() for name in training.classes + validation.classes):
            raise ConfigError("--ignore-label needs masks, or classes that are named by numbers.")
        for source in (training, validation):
            codes, names = source.class_names()
            source.label_by(Coded(codes, ["" if n in map(str, ignored) else n for n in names]))
    match_names(training, validation, "--train", "--val")
    if task.targets == "masks" and reading.empty_labels == "auto":
        refuse_classes_without_masks(training, "--train")
        refuse_classes_without_masks(validation, "--val")
    return task, with_targets(training, "--train"), with_targets(validation, "--val")
