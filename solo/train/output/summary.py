"""What a run leaves in its folder at the end, and its last words."""

import math
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import solo
from solo import files, runs
from solo.backbones.store import read_model, save_backbone
from solo.data.dataset import Dataset
from solo.errors import log
from solo.train.loop.callbacks import History
from solo.train.output.console import say
from solo.train.output.loggers import Tracker
from solo.train.output.saving import LAST
from solo.train.plan import Plan

_CLASSES_SHOWN = 3


def finish(
    plan: Plan, dataset: Dataset, folder: Path, history: History, tracker: Tracker | None
) -> None:
    latest = history.latest
    save_backbone(folder / "backbone", read_model(folder / LAST))
    classes = [
        (name, images, 100 * hits / images)
        for name, (hits, images) in zip(dataset.train.classes, history.per_class, strict=False)
        if images
    ]
    versions = {"solo": solo.__version__, "python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in ("torch", "lightning", "timm")}
    summary: dict[str, Any] = {k: v if math.isfinite(v) else None for k, v in latest.items()}
    if classes:
        files.write_csv(folder / "per_class.csv", [("class", "images", "acc1"), *classes])
        summary["per_class_acc1"] = {name: accuracy for name, _, accuracy in classes}
    summary |= {"skipped_images": len(history.skipped), "warnings": history.warnings}
    summary |= {"versions": versions}
    files.write_json(folder / runs.SUMMARY, {"format_version": runs.FORMAT_VERSION, **summary})
    _say_results(history, classes)
    write_report(plan, dataset, folder, tracker)
    say(f"Finished: {folder}")


def _say_results(history: History, classes: list[tuple[str, int, float]]) -> None:
    latest = history.latest
    if "val_knn_acc1" in latest:
        before = latest.get("initial_val_knn_acc1")
        start = "" if before is None else f"{before:.1f}% before training, "
        say(f"kNN accuracy: {start}{latest['val_knn_acc1']:.1f}% after.")
    for name, accuracy in latest.items():
        if name.startswith("val_acc1_lr_"):
            rate = name.removeprefix("val_acc1_lr_")
            best = rate == f"{latest['best_lr']:g}"
            say(f"  lr {rate}: {accuracy:.1f}%{' (the best)' * best}")
    if "val_acc1" in latest:
        say(f"Linear accuracy: {latest['val_acc1']:.1f}% top-1, {latest['val_acc5']:.1f}% top-5.")
    if hardest := sorted(classes, key=lambda row: row[2])[:_CLASSES_SHOWN]:
        names = ", ".join(f"{files.printable(name)} {share:.1f}%" for name, _, share in hardest)
        say(f"Hardest classes: {names}. All are in per_class.csv.")
    if history.skipped:
        say(f"Images that could not be read: {len(history.skipped)}, in skipped_images.csv.")


def write_report(plan: Plan, dataset: Dataset, folder: Path, tracker: Tracker | None) -> None:
    """The run is whole by now, so nothing that goes wrong here may fail it."""
    if not plan.cfg.report.enabled:
        return
    try:
        from solo.reports.page import write_run_report

        galleries = write_run_report(
            folder, folder / runs.REPORT, dataset.train, plan.layout.device
        )
        say(f"Report: {folder / runs.REPORT}")
        if tracker and galleries:
            tracker.show({g.name: g.sheet() for g in galleries}, plan.length.total_steps)
    except Exception as error:
        log.warning("There is no report (%s). `solo report` tries again.", error)
