"""`solo evaluate`: probes on several models' frozen features, and predictors as they are."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from solo import outputs, storage
from solo.backbones.store import Model
from solo.data.guard import MAX_SKIPPED, Guard, check_max_skipped, check_readable
from solo.data.infer.description import some
from solo.data.inputs import Images, places_of
from solo.data.provenance import TrainedOn, trained_on
from solo.data.sources.base import Source, Subset
from solo.data.sources.identity import digests
from solo.data.sources.options import ReadOptions
from solo.errors import ConfigError, DataError, warnings_once
from solo.eval.findings import Findings
from solo.evaluation import baselines, head_labels, page
from solo.evaluation.anomaly.comparison import evaluate_anomalies
from solo.evaluation.draws import Draws, draw_labels
from solo.evaluation.embedded import with_stored_features
from solo.evaluation.labelled import open_task, open_validation
from solo.evaluation.pairing import Replicates, paired
from solo.evaluation.predictors import Predictors, with_own_heads
from solo.evaluation.propagation import NeighbourGraph
from solo.evaluation.results import ALL, Evaluation, Shots
from solo.evaluation.tasks.base import DownstreamTask, SplitFeatures
from solo.evaluation.tasks.segmentation import Segmentation
from solo.evaluation.unlabelled import open_pool
from solo.exports import history
from solo.inference.devices import takes_devices
from solo.inference.embedding_files import stored_table
from solo.inference.features import Extractor
from solo.inference.model_input import check_fit_for_masks
from solo.inference.predictor import Head, Predictor, save_predictor
from solo.progress import activity
from solo.reports import mistakes
from solo.storage import Place
from solo.terminal import printable

_FOR_PROBES = ("size", "fit", "tile_size", "layer", "network", "method")  # of the options
_MOST_DRAWS = 1000
_MOST_POINTS = 20  # of the curve
_MOST_DIGITS = 9  # of a number of labels


@dataclass
class _Candidate:
    name: str
    extractor: Extractor
    features: SplitFeatures
    head: Head | None = None  # fitted on all labels


@dataclass(frozen=True)
class _Job:
    """What `evaluate` was asked, once that is checked."""

    names: list[str]
    task: str | None
    reading: ReadOptions
    ignored: list[int]
    max_skipped: float
    options: dict[str, Any]  # of the models
    open_output: Callable[[], outputs.Output | None]  # after the checks, and before the work
    warnings: list[str]  # that have been logged so far


@takes_devices
def evaluate(
    models: Model | Sequence[Model],
    train: Images | None = None,
    val: Images | None = None,
    shots: str | Shots | Sequence[Shots] | None = None,
    task: str | None = None,
    ignore_label: int | Sequence[int] | None = None,
    out: Place | None = None,
    draws: int | None = None,
    *,
    unlabelled: Images | None = None,
    max_skipped: float = MAX_SKIPPED,
    good_label: str | Sequence[str] | None = None,
    false_alarms: float | None = None,
    bank_size: int | None = None,
    **options: Any,
) -> Evaluation:
    """Compare models on a task, beside raw pixels and an untrained network.

    A run of `solo.finetune` for this task is scored with its own head, and without `train` so is
    any PREDICTOR.

    Args:
        models: one or more runs, checkpoints, exports or hub names.
        train: the labelled images on which linear probes are fitted. Like `val` and `unlabelled`,
            it may be a torch Dataset, or what `embed` wrote with the first model.
        val: the labelled images on which those are scored.
        shots: numbers of labels for each class, and "all". By default 1, 5, 20 and all.
        task: classes, multilabel, regression, retrieval, segmentation, detection or anomaly. By
            default it follows from the targets.
        ignore_label: mask values, or classes, that are neither learned nor scored.
        out: a folder for report.html, and for best/, the best model with its head.
        draws: how often each number of labels is drawn.
        unlabelled: more images, to which the probes for classes propagate their labels.
        max_skipped: the largest share of either side's images that may be unreadable.
        good_label: for anomalies, the class or classes without a defect.
        false_alarms: for anomalies, the share of good images that may exceed the threshold (0.05).
        bank_size: for anomalies, the most good patches that are kept.
        options: those of `solo.knn`.

    Returns:
        The scores with their intervals, the paired differences and the best model.

    Example:
        models = ["runs/dino", "facebook/dinov2-small"]
        print(solo.evaluate(models, "images/train", "images/val", shots=[5, "all"], out="compared"))
        print(solo.evaluate(["runs/from-dino", "runs/from-imagenet"], val="cells/val"))
    """
    names = list(dict.fromkeys(os.fspath(model) for model in storage.listed(models)))
    if not names or {baselines.PIXELS, baselines.UNTRAINED} & set(names):
        raise ConfigError("Name at least one MODEL. Write a folder `pixels` or `untrained` with ./")
    asked_shots, ignored = checked_options(shots, draws, ignore_label, max_skipped)
    for_anomalies: dict[str, Any] = {
        "good_label": good_label,
        "false_alarms": false_alarms,
        "bank_size": bank_size,
    }
    for_probes = {"shots": shots, "draws": draws, "unlabelled": unlabelled}
    if task == "anomaly":
        _refuse(for_probes | {"ignore_label": ignore_label}, "is not for --task anomaly")
        return evaluate_anomalies(names, train, val, out, max_skipped, **for_anomalies, **options)
    _refuse(for_anomalies, "needs --task anomaly")
    if val is None:
        raise ConfigError(
            "--val is needed: the labelled images to score on. For runs with data.val_fraction, "
            "give their data.train_path, of which only the held-out images are scored."
        )
    with warnings_once() as warnings, contextlib.ExitStack() as stack:
        reading = ReadOptions.take_from(options)
        inputs = [*names, *places_of(train), *places_of(val), *places_of(unlabelled)]

        def open_output() -> outputs.Output | None:
            if out is None:
                return None
            return stack.enter_context(outputs.folder(out, "solo evaluate", inputs=inputs))

        job = _Job(names, task, reading, ignored, max_skipped, options, open_output, warnings)
        own, opened = names, None
        if train is not None:
            own, opened = with_own_heads(names, val, task, reading, ignored)
        if train is not None and own != names:
            return _with_probes(job, own, train, val, unlabelled, asked_shots, draws)
        remedy = "give RUN/backbone" if train is not None else "add --train"
        _refuse(for_probes, f"is for probes, and each has its own head. For those, {remedy}")
        return _as_they_are(job, val, opened)


def _refuse(given: dict[str, Any], reason: str) -> None:
    for name, value in given.items():
        if value is not None:
            raise ConfigError(f"--{name.replace('_', '-')} {reason}.")


def _as_they_are(job: _Job, val: Images, opened: Source | None) -> Evaluation:
    """Every model is a predictor. `opened` is `val`, if that has been opened."""
    predictors = Predictors(job.names, job.task, job.options)
    validation = opened or open_validation(val, predictors.task, job.reading, job.ignored)
    guard = Guard()
    predictors.match(guard, predictors.unseen(guard, validation), job.ignored)
    output = job.open_output()
    evaluation = predictors.compared(job.max_skipped)
    evaluation.warnings = list(dict.fromkeys([*job.warnings, *guard.warnings]))
    evaluation.data = {"val": validation.description.as_json()}
    if output:
        _write_predictor(output, evaluation, predictors)
    return evaluation


def _with_probes(
    job: _Job,
    own: list[str],
    train: Images,
    val: Images,
    unlabelled: Images | None,
    shots: list[Shots] | None,
    draws: int | None,
) -> Evaluation:
    """The models in `own` keep their heads, and stand beside the probes with all labels."""
    names = [name for name in job.names if name not in own]
    reading, ignored, max_skipped, options = job.reading, job.ignored, job.max_skipped, job.options
    predictors = None
    if own:
        running = {key: value for key, value in options.items() if key not in _FOR_PROBES}
        predictors = Predictors(own, job.task, running)
        shots = shots and [*(each for each in shots if each != ALL), ALL]
    given = {"--train": train, "--val": val, "--unlabelled": unlabelled}
    stored, first = with_stored_features(given, names[0], options)
    train, val = stored.get("--train", train), stored.get("--val", val)
    unlabelled = stored.get("--unlabelled", unlabelled)
    task = predictors.task if predictors else job.task
    task_class, training, validation = open_task(train, val, task, reading, ignored)
    if unlabelled is not None and not task_class.uses_unlabelled:
        raise ConfigError(f"--unlabelled is for classes, and the task is {task_class.name}.")
    if task_class.targets == "masks":
        check_fit_for_masks(options.get("fit"))
    data = {"train": training.description.as_json(), "val": validation.description.as_json()}
    seen = {name: trained_on(name) for name in names}
    guard = Guard(by_pixels=True)
    validation = predictors.unseen(guard, validation) if predictors else validation
    training, validation = without_leaks(guard, task_class, training, validation, seen)
    pool = None
    if unlabelled is not None:
        pool = open_pool(unlabelled, reading, training, validation, guard)
        data["unlabelled"] = pool.description.as_json()
    if predictors:
        predictors.match(guard, validation, ignored)
        predictors.state_mask_values(training)
    downstream = task_class(training, validation, ignored)
    if predictors and isinstance(downstream, Segmentation):
        predictors.truth.check_probes(downstream.values, len(training))
    _draws(downstream, shots, 2, quiet=True)  # mistakes, before any model runs
    output = job.open_output()
    extractors = {names[0]: first} if first else {}
    for name in names[len(extractors) :]:
        extractors[name] = Extractor(name, **options, resizer="pillow")
    models_run = _with_baselines(extractors, downstream) if not first else extractors.items()
    readable = predictors.run(max_skipped) if predictors else None
    downstream, candidates, rows = _encoded(downstream, models_run, ignored, max_skipped, readable)
    pooled = None if pool is None else _add_graphs(candidates, pool, max_skipped)
    plan = plan_of(downstream, shots, draws, seen)
    for warning in downstream.warnings:
        guard.warn(warning)
    of_heads = predictors.replicates(rows, downstream.jackknife) if predictors else {}
    inputs = {name: extractor.input.as_json() for name, extractor in extractors.items()}
    evaluation = replace(
        _compared(downstream, candidates, plan, job.names, of_heads),
        warnings=list(dict.fromkeys([*job.warnings, *guard.warnings])),
        skipped_train_images=len(training) - len(downstream.train),
        skipped_val_images=len(validation) - len(downstream.val),
        unlabelled_images=pooled,
        data=data,
        inputs=inputs | (predictors.inputs() if predictors else {}),
    )
    if output and predictors and evaluation.best in own:
        _write_predictor(output, evaluation, predictors)
    elif output:
        best = candidates[names.index(evaluation.best)]
        others = predictors.findings() if predictors else {}
        _write_probe(output, evaluation, downstream, best, seen[best.name], others)
    return evaluation


def checked_options(
    shots: str | Shots | Sequence[Shots] | None,
    draws: int | None,
    ignore_label: int | Sequence[int] | None,
    max_skipped: float,
) -> tuple[list[Shots] | None, list[int]]:
    """The numbers of labels that were asked for, and the ignored labels."""
    if draws is not None and not 2 <= draws <= _MOST_DRAWS:
        raise ConfigError(f"--draws must be from 2 to {_MOST_DRAWS:,}, not {draws}.")
    check_max_skipped(max_skipped)
    asked_shots = _parsed(shots)
    ignored = [ignore_label] if isinstance(ignore_label, int) else list(ignore_label or ())
    if any(abs(value) >= 1 << 31 for value in ignored):
        raise ConfigError("--ignore-label takes a class, a mask's value or a colour, below 2^31.")
    return asked_shots, ignored


def without_leaks(
    guard: Guard, task: type[DownstreamTask], train: Source, val: Source, seen: dict[str, TrainedOn]
) -> tuple[Source, Source]:
    """Both sides, so that no model of `seen` is scored on an image whose label it has had."""
    for name, images in seen.items():
        val = guard.unseen(train, val, name, images)
    if not task.allows_overlap:
        train = guard.without_shared(train, val)
    guard.check_groups(train, val)
    return train, val


def plan_of(
    task: DownstreamTask, asked: list[Shots] | None, draws: int | None, seen: dict[str, TrainedOn]
) -> dict[Shots, Draws]:
    """The labels to draw. What is amiss with them is added to the task's warnings."""
    plan = _draws(task, asked, draws or task.default_draws)
    if list(plan) != [ALL]:
        _warn_of_seen_labels(task, seen)
    return plan


def scored_alone(
    task: DownstreamTask,
    name: str,
    extractor: Extractor,
    shots: Shots,
    draws: int | None,
    ignored: list[int],
    max_skipped: float,
) -> Evaluation:
    """One model at one number of labels, with the draws that any other would get."""
    task, candidates, _ = _encoded(task, [(name, extractor)], ignored, max_skipped)
    plan = _draws(task, [shots], draws or task.default_draws, quiet=True)
    return _compared(task, candidates, plan, [name], {})


def _warn_of_seen_labels(task: DownstreamTask, seen: dict[str, TrainedOn]) -> None:
    """A score "with 5 labels" of a model that has learned from all of them."""
    rows = np.arange(len(task.train))
    for name, images in seen.items():
        uses = {"has learned from": images.labelled, "was chosen by": images.chosen_on}
        for use, known in uses.items():
            if len(known) and np.isin(digests(task.train, rows), known).any():
                task.warnings.append(
                    f"{name} {use} labels of --train, so its scores with few labels rest on more "
                    "labels than they say."
                )


def _parsed(shots: str | Shots | Sequence[Shots] | None) -> list[Shots] | None:
    if shots is None:
        return None
    items = str(shots).split(",") if isinstance(shots, str | int) else shots
    words = [str(item).strip().lower() for item in items]
    if len(words) > _MOST_POINTS or any(len(word) > _MOST_DIGITS for word in words):
        raise ConfigError(
            f"--shots takes at most {_MOST_POINTS} numbers, of up to {_MOST_DIGITS} digits."
        )
    if not words or not all(word == ALL or (word.isdecimal() and int(word)) for word in words):
        raise ConfigError(f"--shots takes numbers above 0 and `all`, as in 1,5,all, not {shots}.")
    numbers = sorted({int(word) for word in words if word != ALL})
    return [*numbers, ALL] if ALL in words else [*numbers]


def _draws(
    task: DownstreamTask, asked: list[Shots] | None, count: int, quiet: bool = False
) -> dict[Shots, Draws]:
    """The training rows for each point of the curve."""
    sizes = {name: len(rows) for name, rows in task.members.items() if len(rows)}
    everything = Draws([np.arange(len(task.train))], 1.0)
    plan: dict[Shots, Draws] = {}
    for shots in asked or [*task.default_shots, ALL]:
        if shots == ALL:
            plan[ALL] = everything
            continue
        short = [name for name, size in sizes.items() if size < shots]
        lack = f"--train has fewer than {shots} images of {some(short)}"
        if short and asked and (task.needs_full_draws or len(short) == len(sizes)):
            raise DataError(
                f"--shots {shots}: {lack}. Ask for at most {min(sizes.values())}, or `all`."
            )
        if not asked and max(sizes.values()) <= shots:
            continue
        if short and not quiet:
            task.warnings.append(f"{lack}, so at {shots} labels those give all that they have.")
        plan[shots] = draw_labels(list(task.members.values()), task.groups, shots, count)
    return plan


def _encoded(
    task: DownstreamTask,
    extractors: Iterable[tuple[str, Extractor]],
    ignored: list[int],
    max_skipped: float,
    val_rows: np.ndarray | None = None,
) -> tuple[DownstreamTask, list[_Candidate], np.ndarray]:
    """Each model's features. If some images cannot be read, the task is made anew without them.

    It also returns the positions of the validation images that are left, of those in `val_rows`.
    """
    sides = {"--train": task.train, "--val": task.val}
    readable = {key: np.arange(len(source)) for key, source in sides.items()}
    if val_rows is not None:
        readable["--val"] = val_rows
    encoded = []
    for name, extractor in extractors:
        tables = {
            key: stored_table(source, extractor) or task.encode(extractor, source, key)
            for key, source in sides.items()
        }
        for key, (found, _) in tables.items():
            check_readable(key, len(found), len(sides[key]), max_skipped, "--max-skipped")
            readable[key] = np.intersect1d(readable[key], found)
        encoded.append((name, extractor, tables))
    if sum(map(len, readable.values())) < len(task.train) + len(task.val):
        train, val = (Subset(sides[key], rows) for key, rows in readable.items())
        task = type(task)(train, val, ignored)
    candidates = []
    for name, extractor, tables in encoded:
        train_feats, val_feats = (
            feats if len(rows) == len(found) else feats[np.searchsorted(found, rows)]
            for rows, (found, feats) in zip(readable.values(), tables.values(), strict=True)
        )
        features = SplitFeatures(train_feats, val_feats, extractor.device)
        candidates.append(_Candidate(name, extractor, features))
    return task, candidates, readable["--val"]


def _add_graphs(candidates: list[_Candidate], pool: Source, max_skipped: float) -> int:
    """Let each model's probes use the pool. Returns the number of its readable images."""
    readable = 0
    for candidate in candidates:
        features = candidate.features
        feats = features.train
        if len(pool):
            extractor = candidate.extractor
            _, more = stored_table(pool, extractor) or extractor.table(pool, "--unlabelled")
            readable = len(more)
            check_readable("--unlabelled", readable, len(pool), max_skipped, "--max-skipped")
            feats = torch.cat([feats, more])
        candidate.features = replace(features, graph=NeighbourGraph(feats, features.device))
    return readable


def _with_baselines(
    given: dict[str, Extractor], task: DownstreamTask
) -> Iterator[tuple[str, Extractor]]:
    """The baselines come last, since they read images as the first model has found to be right."""
    for name, extractor in given.items():
        task.prepare(extractor)
        yield name, extractor
    first = next(iter(given.values()))
    yield baselines.UNTRAINED, baselines.untrained_like(first)
    yield baselines.PIXELS, baselines.pixels_like(first, task.targets == "masks")


def _compared(
    task: DownstreamTask,
    candidates: list[_Candidate],
    plan: dict[Shots, Draws],
    given: list[str],
    of_heads: Replicates,
) -> Evaluation:
    """`of_heads` has the scores of the `given` models that are no candidates for a probe."""
    replicates: Replicates = {name: {} for name in given} | of_heads
    for candidate, (shots, drawn) in itertools.product(candidates, plan.items()):
        with activity(f"Fitting probes for {printable(candidate.name)}, with {shots} labels"):
            trials = [task.trial(candidate.features, rows) for rows in drawn.rows]
        if shots == ALL:
            candidate.head = trials[0][1]
        replicates.setdefault(candidate.name, {})[shots] = {
            metric: np.stack([scores[metric] for scores, _ in trials]) for metric in task.metrics
        }
    shares = {shots: drawn.share for shots, drawn in plan.items()}
    results, differences, best = paired(replicates, given, task.metrics, task.step, shares)
    return Evaluation(
        task=task.name,
        metric=task.metrics[0],
        results=results,
        differences=differences,
        best=best,
        train_images=len(task.train),
        val_images=len(task.val),
        draws=max(len(drawn.rows) for drawn in plan.values()),
        guessing={metric: metric.scale * float(v) for metric, v in task.guessing().items()},
        predictors=list(of_heads),
    )


def _write_probe(
    output: outputs.Output,
    evaluation: Evaluation,
    task: DownstreamTask,
    best: _Candidate,
    seen: TrainedOn,
    others: dict[str, Findings],
) -> None:
    """The folder of a comparison that a probe has won. `others` are the predictors' findings."""
    folder, extractor = output.draft / "best", best.extractor
    head = best.head or task.fit(best.features, np.arange(len(task.train)))
    described = replace(task.outputs(), fit=extractor.spec.fit, tile_size=extractor.spec.tile_size)
    described = replace(described, layer=extractor.layer)
    save_predictor(folder, extractor.stored(), Predictor(head, described))
    seen.save(folder)
    head_labels.save_for_head(folder, head_labels.of_all(task.train))
    history.save(
        folder, [*history.of_model(best.name), history.of_evaluation(evaluation.as_json())]
    )
    findings, decoder = task.findings(best.features, head), extractor.pipeline.decoder
    if isinstance(task, Segmentation):
        masks = functools.partial(task.segment, best.features, head)
        gallery = mistakes.of_masks(task.val, findings.worst, decoder, task.names, masks)
    else:
        gallery = mistakes.of_whole_images(task.val, findings.worst, decoder)
    page.write(output, evaluation, {best.name: findings} | others, gallery)


def _write_predictor(
    output: outputs.Output, evaluation: Evaluation, predictors: Predictors
) -> None:
    """The folder of a comparison that a predictor has won."""
    best = evaluation.best
    evaluation.has_best_folder = predictors.copy(best, output.draft / "best")
    findings = predictors.findings()
    gallery = predictors.gallery(best, findings[best])
    page.write(output, evaluation, {best: findings[best]} | findings, gallery)
