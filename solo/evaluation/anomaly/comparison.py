"""`solo evaluate --task anomaly`: a bank of good patches for each model, on the same images."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from solo import outputs
from solo.config.blocks.views import shape_in_words
from solo.data.guard import Guard, check_max_skipped
from solo.data.inputs import Images, places_of
from solo.data.provenance import TrainedOn, trained_on
from solo.data.sources.options import ReadOptions
from solo.errors import ConfigError, warnings_once
from solo.evaluation.anomaly import bank, detectors, page
from solo.evaluation.anomaly.detectors import Detector
from solo.evaluation.anomaly.images import AnomalyImages, open_anomaly_images
from solo.evaluation.anomaly.results import AnomalyEvaluation, Decisions
from solo.evaluation.anomaly.scoring import Scoring
from solo.evaluation.metrics import AUROC
from solo.evaluation.page import RESULTS
from solo.exports import history
from solo.inference.anomaly import check_whole_image, save_anomaly_predictor
from solo.inference.features import Extractor
from solo.serialization import write_csv, write_json
from solo.storage import Place

SCORES = "scores.csv"
_BANK_SIZES = range(32, 1_000_001)
_MUCH_SMALLER = 6  # times, on a side


def evaluate_anomalies(
    names: list[str],
    train: Images | None,
    val: Images | None,
    out: Place | None,
    max_skipped: float,
    good_label: str | Sequence[str] | None = None,
    false_alarms: float | None = None,
    bank_size: int | None = None,
    **options: Any,
) -> AnomalyEvaluation:
    """The arguments are those of `solo.evaluate`, with the models as `names`."""
    if train is None:
        raise ConfigError("--task anomaly needs --train, with good images.")
    _check(false_alarms, bank_size, max_skipped, options)
    stated = [good_label] if isinstance(good_label, str | int) else list(good_label or ())
    with warnings_once() as warnings, contextlib.ExitStack() as stack:
        reading = ReadOptions.take_from(options)
        seen = {name: trained_on(name) for name in names}
        guard = Guard(by_pixels=True)
        images = open_anomaly_images(
            train, val, reading, [*map(str, stated)], false_alarms, max_skipped, seen, guard
        )
        if images.val is None and (len(names) > 1 or out is None):
            raise ConfigError(
                "--train has only good images, so there is no score. Add --val with good and "
                "defective ones, or give one MODEL and --out to get its predictor."
            )
        scoring = images.val and Scoring(images.val, guard)
        output = None
        places = [*places_of(train), *places_of(val)]
        if out is not None:
            inputs = [*names, *places]
            output = stack.enter_context(outputs.folder(out, "solo evaluate", inputs=inputs))
        fitted = dict(_fitted(names, images, bank_size or bank.DEFAULT_SIZE, options, guard))
        evaluation = _compared(fitted, names, images, scoring)
        evaluation.warnings = list(dict.fromkeys([*warnings, *guard.warnings]))
        if output:
            evaluation.folder = output.path
            best = evaluation.best
            _write(output.draft, evaluation, fitted[best], scoring, seen[best])
            page.write_report(output.draft, evaluation, fitted[best], scoring)
    return evaluation


def _check(
    false_alarms: float | None, bank_size: int | None, max_skipped: float, options: dict[str, Any]
) -> None:
    check_max_skipped(max_skipped)
    check_whole_image(options.get("fit"), options.get("tile_size"))
    if false_alarms is not None and not 1e-9 <= false_alarms < 1:
        raise ConfigError(
            f"--false-alarms is a share between 0 and 1, as in 0.05, not {false_alarms:g}."
        )
    if bank_size is not None and bank_size not in _BANK_SIZES:
        raise ConfigError(
            f"--bank-size must be from {_BANK_SIZES[0]} to {_BANK_SIZES[-1]:,}, not {bank_size}."
        )


def _fitted(
    names: list[str], images: AnomalyImages, size: int, options: dict[str, Any], guard: Guard
) -> Iterator[tuple[str, Detector]]:
    """Each model's detector and, if there is something to score, the first one's baselines."""
    models: dict[str, tuple[Extractor, Any]] = {}  # each with its `detectors.Features`
    whole: dict[str, Any] = options | {"fit": "whole", "resizer": "pillow"}
    for name in names:  # all mistakes come before any work
        extractor = Extractor(name, **whole)
        if options.get("size") is None:
            detectors.follow_shape(extractor, images.bank.glance.shapes)
            _warn_of_shrinking(extractor, images.bank.glance.shapes, guard)
        extractor.examine(images.bank.source, "--train")
        if images.val:
            extractor.examine(images.val.source, "--val")
        models[name] = extractor, detectors.features_of(extractor, options.get("layer"))
    if images.val:
        models |= detectors.baselines_like(*models[names[0]])
    for name, (extractor, features) in models.items():
        extractor.announce()
        yield name, detectors.fit_detector(extractor, features, images, size)


def _warn_of_shrinking(extractor: Extractor, shapes: np.ndarray, guard: Guard) -> None:
    factor = math.sqrt(np.median(shapes.prod(1)) / math.prod(extractor.spec.input_shape))
    if factor > _MUCH_SMALLER:
        guard.warn(
            f"{extractor.name} sees the images at {shape_in_words(extractor.spec.size)}, "
            f"{factor:.0f} times smaller than they are, so small defects vanish. --size shows more."
        )


def _compared(
    fitted: dict[str, Detector], given: list[str], images: AnomalyImages, scoring: Scoring | None
) -> AnomalyEvaluation:
    evaluation = AnomalyEvaluation(
        task="anomaly",
        metric=AUROC,
        results=[],
        differences=[],
        best=given[0],
        train_images=len(images.bank.source) + len(images.held_out.source),
        val_images=len(images.val.source) if images.val else 0,
        draws=1,
        skipped_train_images=images.skipped["--train"],
        skipped_val_images=images.skipped.get("--val", 0),
        data=images.data,
        false_alarms=images.false_alarms,
        held_out_images=len(images.held_out.source),
        good_classes=images.good_classes,
        notes=images.notes,
    )
    for name in given:
        own = fitted[name]
        decisions = Decisions(own.spec.threshold, own.spec.layers, len(own.network.patches))
        evaluation.decisions[name] = (
            scoring.with_alarms(decisions, own.scores) if scoring else decisions
        )
        evaluation.inputs[name] = own.extractor.input.as_json()
    if scoring:
        scores = {name: scoring.scores(detector) for name, detector in fitted.items()}
        evaluation.results = [scoring.result(name, own) for name, own in scores.items()]
        evaluation.differences = scoring.differences(scores, given)
        evaluation.best = max(given, key=lambda name: scores[name][AUROC][0])
        evaluation.guessing = dict.fromkeys(scores[given[0]], 0.5)
        evaluation.images_without_mask = scoring.images_without_mask
    return evaluation


def _write(
    folder: Path,
    evaluation: AnomalyEvaluation,
    best: Detector,
    scoring: Scoring | None,
    seen: TrainedOn,
) -> None:
    save_anomaly_predictor(folder / "best", best.extractor.stored(), best.network, best.spec)
    seen.save(folder / "best")
    history.save(folder / "best", history.of_model(evaluation.best))
    write_json(folder / RESULTS, {"format_version": 1, **evaluation.as_json()})
    if scoring:
        source, kinds = scoring.val.source, scoring.val.truth.kinds.tolist()
        scores = best.scores.round(6).tolist()
        rows = zip(map(source.name, range(len(source))), kinds, scores, strict=True)
        write_csv(folder / SCORES, [("path", "label", "score"), *rows])
