"""What a run leaves in its folder at the end, and its last words."""

import math
import platform
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from solo import run_files
from solo.backbones.spec import names_a_function
from solo.backbones.store import read_model, save_backbone
from solo.config.schema import FINETUNE
from solo.data.dataset import Dataset
from solo.data.provenance import trained_on
from solo.errors import log
from solo.reports.run import Run as Report
from solo.reports.verdict import Verdict, note_on_folders
from solo.runs.manifest import descriptions
from solo.runs.work_folder import WorkFolder
from solo.serialization import write_json
from solo.terminal import printable, say
from solo.train import view_cache
from solo.train.loggers import Tracker
from solo.train.loop.state import History
from solo.train.preparation import Run
from solo.train.ranking import FIGURES, ranks_of_run
from solo.version import __version__


def finish(
    run: Run, dataset: Dataset, work: WorkFolder, history: History, tracker: Tracker | None
) -> None:
    folder = work.path
    latest = history.latest
    save_backbone(folder / "backbone", read_model(work.last_checkpoint))
    trained_on(folder).save(folder / "backbone")
    entries, lines = run.task.summarise(run.model, work, dataset, latest, history.per_class)
    ranks = ranks_of_run(run, dataset.train, work.last_checkpoint)
    versions = {"solo": __version__, "python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in ("torch", "lightning", "timm")}
    summary = {
        "format_version": run_files.FORMAT_VERSION,
        **{name: value if math.isfinite(value) else None for name, value in latest.items()},
        **entries,
        **ranks,
        "train_images": len(dataset.train),
        "image_side": run.plan.stats.side,
        "skipped_images": len(history.skipped),
        "data": descriptions(dataset),
        "warnings": history.warnings,
        "versions": versions,
    }
    summary |= history.scorecard | history.mixing
    if dataset.val and run.cfg.data.val_fraction:
        summary["classes_note"] = note_on_folders(dataset.val)
    verdict = Report.read(folder, summary).verdict
    view_cache.remove_files(folder)
    _write_summary(folder, summary, verdict)
    for line in lines if run.cfg.method == FINETUNE else (*_accuracies(summary), *lines):
        say(line)
    if ranks.get("rankme"):
        say(
            f"Without labels: RankMe {ranks['rankme']:.1f}, LiDAR {ranks['lidar']:.1f}. "
            "Both count the independent ways in which the features differ."
        )
        _log_ranks(run, {name: ranks[name] for name in FIGURES})
    if history.skipped:
        say(f"Images that could not be read: {len(history.skipped)}, in skipped_images.csv.")
    verdict = write_report(run, dataset, work, tracker) or verdict
    say(printable(f"Verdict: {verdict.text}"))
    for warning in dataset.guard.warnings:
        say(printable(f"Note: {warning}"))


def _log_ranks(run: Run, figures: dict[str, float]) -> None:
    """To the caller's own Lightning loggers. The Tracker reads summary.json as it closes."""
    for logger in run.model.trainer.loggers:
        try:
            logger.log_metrics(figures, step=run.model.step)
            logger.save()
        except Exception as error:
            log.warning("%s did not take RankMe and LiDAR (%s).", type(logger).__name__, error)


def _write_summary(folder: Path, summary: dict[str, Any], verdict: Verdict) -> None:
    entries = {"verdict": verdict.text, "verdict_outcome": verdict.outcome}
    write_json(folder / run_files.SUMMARY, summary | entries)


def _accuracies(summary: dict[str, Any]) -> Iterator[str]:
    """Where the classes are uneven, balanced accuracy leads."""
    uneven = summary.get("val_is_uneven")
    for name, metric in (("balanced accuracy", "balanced_acc"), ("accuracy", "acc1"))[not uneven :]:
        if (after := summary.get(f"val_knn_{metric}")) is not None:
            before = summary.get(f"initial_val_knn_{metric}")
            start = "" if before is None else f"{before:.1f}% before training, "
            yield f"kNN {name}: {start}{after:.1f}% after."
    if uneven and "val_balanced_acc" in summary:
        yield f"Linear balanced accuracy: {summary['val_balanced_acc']:.1f}%."
    if "val_acc1" in summary:
        top1, top5 = summary["val_acc1"], summary["val_acc5"]
        yield f"Linear accuracy: {top1:.1f}% top-1, {top5:.1f}% top-5."
    if "val_majority_acc1" in summary:
        balanced = f", and {summary['val_chance_balanced_acc']:.1f}% balanced" if uneven else ""
        yield (
            f"Guessing the largest class of the {summary['val_images']} validation images gives "
            f"{summary['val_majority_acc1']:.1f}%{balanced}."
        )


def write_report(
    run: Run, dataset: Dataset, work: WorkFolder, tracker: Tracker | None
) -> Verdict | None:
    """The run is whole by now, so nothing that goes wrong here may fail it.

    The report may measure what validation has not, so its verdict goes into the summary.
    """
    if not run.cfg.report.enabled:
        return None
    verdict = None
    try:
        from solo.reports.page import write_run_report

        name = run.cfg.backbone.name
        own = name if names_a_function(name) else run.objects.backbone
        folder = work.path
        path = folder / run_files.REPORT
        device = run.layout.device
        verdict, galleries = write_run_report(
            folder, path, dataset.train, device, own, val=dataset.val
        )
        summary = run_files.read_summary(folder)
        if summary.get("verdict", verdict.text) != verdict.text:
            _write_summary(folder, summary, verdict)
        say(f"Report: {work.home / run_files.REPORT}")
        if tracker and galleries:
            tracker.show({g.name: g.sheet() for g in galleries}, run.length.total_steps)
    except Exception as error:
        log.warning("There is no report (%s). `solo report` tries again.", error)
    return verdict
