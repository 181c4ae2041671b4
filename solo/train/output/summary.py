"""What a run leaves in its folder at the end, and its last words."""

import math
import platform
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import solo
from solo import files, runs
from solo.backbones.spec import names_a_function
from solo.backbones.store import read_model, save_backbone
from solo.batch import NO_LABEL
from solo.data.dataset import Dataset
from solo.data.provenance import trained_on
from solo.errors import log
from solo.train.loop.callbacks import History
from solo.train.output.console import say
from solo.train.output.loggers import Tracker
from solo.train.output.saving import LAST
from solo.train.preparation import Run


def finish(
    run: Run, dataset: Dataset, folder: Path, history: History, tracker: Tracker | None
) -> None:
    latest = history.latest
    save_backbone(folder / "backbone", read_model(folder / LAST))
    trained_on(folder).save(folder / "backbone")
    entries, lines = run.task.summarise(folder, dataset, latest, history.per_class)
    versions = {"solo": solo.__version__, "python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in ("torch", "lightning", "timm")}
    summary = {
        "format_version": runs.FORMAT_VERSION,
        **{name: value if math.isfinite(value) else None for name, value in latest.items()},
        **entries,
        "skipped_images": len(history.skipped),
        "warnings": history.warnings,
        "versions": versions,
    }
    if dataset.val and run.cfg.limit_val_batches is None:
        summary["val_images"] = int((dataset.val.labels != NO_LABEL).sum())
    files.write_json(folder / runs.SUMMARY, summary)
    for line in (*_accuracies(latest), *lines):
        say(line)
    if history.skipped:
        say(f"Images that could not be read: {len(history.skipped)}, in skipped_images.csv.")
    write_report(run, dataset, folder, tracker)
    say(f"Finished: {folder}")


def _accuracies(latest: dict[str, float]) -> Iterator[str]:
    if "val_knn_acc1" in latest:
        before = latest.get("initial_val_knn_acc1")
        start = "" if before is None else f"{before:.1f}% before training, "
        yield f"kNN accuracy: {start}{latest['val_knn_acc1']:.1f}% after."
    if "val_acc1" in latest:
        yield f"Linear accuracy: {latest['val_acc1']:.1f}% top-1, {latest['val_acc5']:.1f}% top-5."


def write_report(run: Run, dataset: Dataset, folder: Path, tracker: Tracker | None) -> None:
    """The run is whole by now, so nothing that goes wrong here may fail it."""
    if not run.cfg.report.enabled:
        return
    try:
        from solo.reports.page import write_run_report

        name = run.cfg.backbone.name
        own = name if names_a_function(name) else run.objects.backbone
        path = folder / runs.REPORT
        galleries = write_run_report(folder, path, dataset.train, run.layout.device, own)
        say(f"Report: {folder / runs.REPORT}")
        if tracker and galleries:
            tracker.show({g.name: g.sheet() for g in galleries}, run.length.total_steps)
    except Exception as error:
        log.warning("There is no report (%s). `solo report` tries again.", error)
