"""Whose labels a predictor has learned from. A MODEL's own list covers only its backbone."""

import contextlib
import io
from dataclasses import replace
from pathlib import Path

import numpy as np

from solo import run_files, storage
from solo.backbones.store import Model
from solo.data import provenance
from solo.data.dataset import is_at_hand, open_dataset, open_sources
from solo.data.provenance import TrainedOn, trained_on
from solo.data.sources.base import Source
from solo.errors import ConfigError, DataError, without_logging
from solo.eval.classifier import is_classifier
from solo.reports.run import Run
from solo.runs.manifest import TRAIN, read_manifest

_HEAD = "head"  # a folder in best/, with the list of its head
_MOST_READ_AGAIN = 20_000  # training images that a run has listed itself


def is_finetuned(model: Model) -> bool:
    """Whether it is a finished run of `solo finetune`."""
    folder = storage.as_path(model)
    return storage.is_file(folder / run_files.PREDICTOR) and run_files.is_finished(folder)


def holds_out(predictor: Model) -> bool:
    """Whether it is a run that took its validation images from `data.train_path`."""
    folder = storage.as_path(predictor)
    manifest = read_manifest(folder) if run_files.is_finished(folder) else None
    return bool(manifest and manifest.experiment.get("data.val_fraction"))


def of_all(source: Source) -> TrainedOn:
    return TrainedOn.of(source, np.ones(len(source), bool))


def save_for_head(best: Path, seen: TrainedOn) -> None:
    storage.make_folder(best / _HEAD)
    seen.save(best / _HEAD)


def learned_by(predictor: Model) -> tuple[TrainedOn, Source | None]:
    """The list of its backbone and its head, and a run's training images if they are at hand.

    With those, the guard also finds copies that have other bytes, and knows whose groups they are.
    """
    folder = storage.as_path(predictor)
    seen = trained_on(folder)
    if storage.is_file(folder / _HEAD / provenance.FILE):
        return seen | trained_on(folder / _HEAD), None
    if is_finetuned(folder):
        images = _training_images(folder, exactly=False)
        is_cheap = (
            images is not None and len(images) <= _MOST_READ_AGAIN and not images.remote_bytes
        )
        return seen, images if is_cheap else None
    images = _training_images(folder, exactly=True) if is_classifier(folder) else None
    if images is None:
        return replace(seen, has_unlisted_labels=True), None
    manifest = read_manifest(folder)
    is_same = bool(manifest and manifest.inputs.get(TRAIN) == images.fingerprint())
    return seen | of_all(images) | TrainedOn(has_unlisted_labels=not is_same), images


def _training_images(run: Path, exactly: bool) -> Source | None:
    """Unless `exactly`, they may include those that the run has held out."""
    try:
        with without_logging(), contextlib.redirect_stderr(io.StringIO()):  # the run has said it
            cfg = Run.read(run).inputs()
            if not is_at_hand(cfg):
                return None
            if exactly:
                return open_dataset(cfg, labelled_only=True).train
            return open_sources(cfg, (None, None), True)[0]
    except (ConfigError, DataError):
        return None
