"""`solo benchmark`: the score of `solo evaluate`, for each model or checkpoint on each data set."""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from solo import outputs, progress, storage
from solo.backbones.store import Model
from solo.data.guard import MAX_SKIPPED, Guard
from solo.data.inputs import Images, open_any, places_of
from solo.data.provenance import TrainedOn, trained_on
from solo.data.sources.base import Source
from solo.data.sources.options import ReadOptions
from solo.errors import ConfigError, DataError, log, warnings_once
from solo.evaluation import baselines, comparison, run_steps
from solo.evaluation.head_labels import is_finetuned
from solo.evaluation.labelled import open_task
from solo.evaluation.results import ALL, Shots
from solo.evaluation.score_cache import Scored, data_fingerprint, remembered
from solo.evaluation.score_table import Benchmark, DataSummary, Row, figure_name
from solo.evaluation.tasks import TASKS, DownstreamTask
from solo.inference.devices import takes_devices
from solo.inference.embedding_files import find_embeddings, model_fingerprint
from solo.inference.features import Extractor
from solo.inference.model_input import check_fit_for_masks
from solo.storage import Place
from solo.terminal import printable

Named = Mapping[str, Any] | Sequence[Place] | Place  # a text may be NAME=PATH
_BASELINES = (baselines.UNTRAINED, baselines.PIXELS)
# The messages of `solo evaluate` call a data set's two sides by its flags.
_SIDES = {"--train": "the training set", "--val": "the validation set"}
_FLAG = re.compile(r"(?<!\S)--(train|val)(?![\w-])")


class _Entry(NamedTuple):
    """A row that is yet to be scored."""

    name: str
    step: int | None
    load: Callable[[], Extractor]


@dataclass(frozen=True)
class _DataSet:
    task: DownstreamTask
    fingerprint: str
    warnings: list[str]


@takes_devices
def benchmark(
    models: Named,
    data: Named,
    out: Place,
    *,
    val: Named | None = None,
    checkpoints: bool = False,
    shots: str | Shots = ALL,
    draws: int | None = None,
    task: str | None = None,
    ignore_label: int | Sequence[int] | None = None,
    max_skipped: float = MAX_SKIPPED,
    **options: Any,
) -> Benchmark:
    """Score several models, or all checkpoints of runs, on several data sets, as `evaluate` does.

    Each score is kept in `out` once it is finished, so the same call goes on after a stop.

    Args:
        models: runs, checkpoints, exports or hub names. A dict, or NAME=MODEL, names their rows.
        data: labelled collections with a training and a validation split, named in the same way.
        out: a folder for table.csv, table.md, table.tex, results.json and each figure-NAME.svg.
        val: by name, the validation images of the data sets that do not hold their own.
        checkpoints: score each checkpoint that the runs have kept, and their step 0.
        shots: one number of labels for each class, or "all".
        draws, task, ignore_label, max_skipped: as for `solo.evaluate`, for every data set.
        options: those of `solo.knn`.

    Returns:
        The scores with their intervals. `str()` of it is the table.

    Example:
        print(solo.benchmark(["runs/dino", "runs/byol"], {"plants": "data/plants"}, "table"))
        solo.benchmark("runs/dino", "data/plants", "curve", checkpoints=True)
    """
    asked_shots, ignored = comparison.checked_options(shots, draws, ignore_label, max_skipped)
    amount, *others = asked_shots or [ALL]
    if others:
        raise ConfigError(f"--shots takes one number or `all` here, not {shots}.")
    named = _named(models, "MODEL", os.fspath)
    if set(named) & set(_BASELINES):
        raise ConfigError("`pixels` and `untrained` name the baselines. Write NAME=MODEL.")
    sides = _sides(data, val)
    reading = ReadOptions.take_from(options)
    inputs = [*named.values(), *(p for pair in sides.values() for s in pair for p in places_of(s))]
    with (
        _rewording_warnings(),
        warnings_once() as logged,
        outputs.folder(out, "solo benchmark", inputs=inputs) as output,
    ):
        notes = [
            f"{name} is scored by a probe on its backbone. `solo evaluate` scores its own head."
            for name, model in named.items()
            if is_finetuned(model)
        ]
        entries = [
            entry
            for name, model in named.items()
            for entry in _entries(name, model, checkpoints, options, notes)
        ]
        # A run's step 0 has its input too, so any entry of the first model serves the baselines.
        entries += [_Entry(name, None, entries[0].load) for name in _BASELINES]
        seen = {name: trained_on(model) for name, model in named.items()}
        sets = {}
        for name, (train, validation) in sides.items():
            with _about(name):
                opened = _opened(train, f"--data {name}", task, reading)
                pair = opened, opened if validation is train else validation
                task_class, *sources = open_task(*pair, task, reading, ignored)
                if task_class.targets == "masks":
                    check_fit_for_masks(options.get("fit"))
                sets[name] = _guarded(task_class, sources, ignored, amount, seen)
            notes += [f"{name}: {_reworded(warning)}" for warning in sets[name].warnings]

        score = functools.partial(_score, output.path, amount, draws, ignored, max_skipped)
        rows = [Row(entry.name, entry.step) for entry in entries]
        summaries = {}
        # Raw pixels come first: they show in little time whether all data sets can be decoded.
        for number in [-1, *range(len(entries) - 1)]:
            entry, row = entries[number], rows[number]
            extractor = entry.load()
            if checkpoints and row.step and extractor.step:  # a live run replaces its last.ckpt
                row.step = extractor.step
            for name, each in sets.items():
                with _about(name):
                    scored = score(entry.name, extractor, each)
                [metric] = [m for m in each.task.metrics if m.name == scored.metric]
                row.scores[name] = scored.interval
                sizes = scored.train_images, scored.val_images
                summaries[name] = DataSummary(metric, scored.guessing, *sizes)
                if lost := len(each.task.train) + len(each.task.val) - sum(sizes):
                    notes.append(f"{name}: {lost} images cannot be read, and are left out.")
                at = "" if row.step is None else f" at step {row.step}"
                progress.note(
                    printable(f"{row.model}{at}, on {name}: {metric.text(scored.interval.value)}")
                )
        notes += [warning for warning in logged if not any(warning in note for note in notes)]
        result = Benchmark(rows, summaries, amount, list(dict.fromkeys(notes)), output.path)
        result.write(output.draft)
    return result


def _named(given: Named, key: str, default_name: Callable[[str], str]) -> dict[str, Any]:
    """From a dict, or from words that are NAME=PATH or a path alone."""
    if isinstance(given, Mapping):
        named = {str(name): value for name, value in given.items()}
    else:
        named = {}
        for word in map(str, storage.listed(given)):
            name, sign, place = word.partition("=")
            if not (sign and name and place) or "/" in name or storage.exists(word):
                name, place = default_name(word), word
            if named.setdefault(name, place) != place:
                raise ConfigError(
                    f"{key}: {named[name]} and {place} are both called {name}. Write NAME=PATH."
                )
    if not named:
        raise ConfigError(f"Name at least one {key}.")
    return named


def _folder_name(place: str) -> str:
    path = Path(storage.absolute(place))
    return (path.parent.name if path.stem == "train" else path.name) or "data"


def _sides(data: Named, val: Named | None) -> dict[str, tuple[Images, Images]]:
    """Each data set's training and validation images. They may be one collection with splits."""
    train = _named(data, "--data", _folder_name)
    only = next(iter(train)) if len(train) == 1 else None
    apart = _named(val, "--val", lambda place: only or _folder_name(place)) if val else {}
    if unknown := apart.keys() - train.keys():
        raise ConfigError(
            f"--val names {min(unknown)}, but the data sets are {', '.join(train)}. Write "
            "--val NAME=IMAGES."
        )
    if len({*map(figure_name, train)}) < len(train) or {"model", "step"} & train.keys():
        raise ConfigError(
            "--data: the names become columns and file names, so they must differ in their Latin "
            "letters or digits, and cannot be `model` or `step`. Write NAME=IMAGES."
        )
    for images in (*train.values(), *apart.values()):
        if embedded := find_embeddings(images)[0]:
            raise ConfigError(f"{embedded[0]} holds one model's embeddings. Give the images.")
    return {name: (images, apart.get(name, images)) for name, images in train.items()}


def _opened(images: Images, key: str, task: str | None, reading: ReadOptions) -> Source:
    """A data set with all its splits, so that it is listed and described once for both sides."""
    reading = replace(reading, split=None)
    if task in TASKS:
        return open_any(images, key, reading.for_targets(TASKS[task].targets))
    source = open_any(images, key, reading)
    if source.targets or len(source.classes) > 1:
        return source
    return open_any(images, key, reading.for_targets("auto"))  # it may have boxes


def _reworded(message: str) -> str:
    return _FLAG.sub(lambda flag: _SIDES[flag[0]], message)


@contextlib.contextmanager
def _rewording_warnings() -> Iterator[None]:
    def reword(record: logging.LogRecord) -> bool:
        record.msg, record.args = _reworded(record.getMessage()), ()
        return True

    log.addFilter(reword)
    try:
        yield
    finally:
        log.removeFilter(reword)


@contextlib.contextmanager
def _about(name: str) -> Iterator[None]:
    """The messages of `solo evaluate` do not say which data set they mean."""
    try:
        yield
    except (ConfigError, DataError) as error:
        error.args = (f"In the data set {name}: {_reworded(str(error))}", *error.args[1:])
        raise


def _entries(
    name: str, model: Model, checkpoints: bool, options: dict[str, Any], notes: list[str]
) -> list[_Entry]:
    """One model's rows. It is loaded once here, so that a mistake shows before any work."""

    def loader(place: Model) -> Callable[[], Extractor]:
        return functools.partial(Extractor, place, **options, resizer="pillow")

    if not checkpoints:
        loader(model)()
        return [_Entry(name, None, loader(model))]
    kept = run_steps.kept_checkpoints(model)
    entries = [_Entry(name, step, loader(path)) for step, path in kept.items()]
    first = entries[0].load

    def at_the_start() -> Extractor:
        extractor = first()
        extractor.name = f"{name} at step 0"
        spec = vars(extractor.net)["spec"]  # at the size of its training
        return extractor.replaced(run_steps.starting_network(storage.as_path(model), spec))

    first()
    try:
        at_the_start()
    except (ConfigError, DataError) as error:
        notes.append(f"{name} has no step 0: {error}")
        log.warning(notes[-1])
        return entries
    return entries if 0 in kept else [_Entry(name, 0, at_the_start), *entries]


def _guarded(
    task_class: type[DownstreamTask],
    sources: Sequence[Any],
    ignored: list[int],
    shots: Shots,
    seen: dict[str, TrainedOn],
) -> _DataSet:
    """All models are scored on the same images: those that none of them has had the labels of."""
    guard = Guard(by_pixels=True)
    train, val = sources
    task = task_class(*comparison.without_leaks(guard, task_class, train, val, seen), ignored)
    comparison.plan_of(task, [shots], None, seen)
    for warning in task.warnings:
        guard.warn(warning)
    return _DataSet(task, data_fingerprint(task), guard.warnings)


def _score(
    out: Path,
    shots: Shots,
    draws: int | None,
    ignored: list[int],
    max_skipped: float,
    name: str,
    loaded: Extractor,
    data: _DataSet,
) -> Scored:
    """Of the row `name`. For a baseline, `loaded` is the model that it stands beside."""
    task = data.task
    extractor = loaded.for_other_images()
    task.prepare(extractor)
    extractor.examine(task.train, _SIDES["--train"])  # which may settle its input
    extractor.examine(task.val, _SIDES["--val"])
    if name == baselines.UNTRAINED:
        extractor = baselines.untrained_like(extractor)
    elif name == baselines.PIXELS:
        extractor = baselines.pixels_like(extractor, task.targets == "masks")

    def compute() -> Scored:
        found = comparison.scored_alone(task, name, extractor, shots, draws, ignored, max_skipped)
        metric, sizes = found.metric, (found.train_images, found.val_images)
        return Scored(found.score(name, shots), found.guessing[metric], *sizes, metric.name)

    spec = extractor.spec
    model = [model_fingerprint(extractor), extractor.dtype]
    model += [] if name == baselines.PIXELS else [spec.architecture, spec.kwargs, spec.stem]
    return remembered(out, [*model, data.fingerprint, shots, draws, ignored, max_skipped], compute)
