"""The names of the files in a run folder, and reading its results."""

import csv
import io
import math
from pathlib import Path
from typing import Any

from solo import storage
from solo.serialization import read_json

FORMAT_VERSION = 1
MANIFEST = "run.json"
LAST = "last.ckpt"
PREVIOUS = "previous.ckpt"
SHARDS = "checkpoint-shards"  # a folder, with one for each checkpoint that FSDP has saved
COMMITS = "checkpoint-commits"  # a folder, in a bucket
CONFIG = "config.yaml"
METRICS = "metrics.csv"
SUMMARY = "summary.json"
REPORT = "report.html"
PREDICTOR = "predictor.json"  # with the next, the head that `solo finetune` has trained
HEAD = "head.safetensors"
VIEW_CACHE = "frozen-outputs"  # a folder, until the run has finished


def absolute_path(folder: Path) -> Path:
    """A local `..` stays, since it may follow a link."""
    return (
        storage.as_path(storage.absolute(folder)) if storage.is_url(folder) else folder.absolute()
    )


def earlier_summary(folder: Path, step: int) -> Path:
    """Where a run that is made longer keeps the summary with which it had finished."""
    return folder / f"summary-step-{step}.json"


def kept_checkpoint(folder: Path, step: int) -> Path:
    return folder / f"step-{step}.ckpt"


def has_started(folder: Path) -> bool:
    return storage.is_file(folder / CONFIG) and storage.is_file(folder / METRICS)


def is_finished(folder: Path) -> bool:
    return storage.exists(folder / SUMMARY) and storage.exists(folder / "backbone" / "config.json")


def read_summary(folder: Path) -> dict[str, Any]:
    """Empty until the run has finished."""
    return read_json(folder / SUMMARY, FORMAT_VERSION) if is_finished(folder) else {}


def final_metrics(folder: Path) -> dict[str, float]:
    numbers = read_summary(folder).items()
    return {k: v for k, v in numbers if isinstance(v, int | float) and k != "format_version"}


def read_rows(path: Path) -> tuple[list[str], list[dict[str, str]]]:
    """The columns and rows of a metrics.csv, without a last line that was cut short."""
    text = storage.read_text(path) if storage.exists(path) else ""
    reader = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1].replace("\0", "")))
    rows = [row for row in reader if (row.get("step") or "").isdecimal()]
    return list(reader.fieldnames or ()), rows


def read_curves(folder: Path) -> dict[str, list[tuple[int, float]]]:
    """Each metric's finite values, as (step, value)."""
    curves: dict[str, list[tuple[int, float]]] = {}
    for row in read_rows(folder / METRICS)[1]:
        for name, text in row.items():
            try:
                value = float(text)
            except (TypeError, ValueError):
                continue
            if math.isfinite(value):
                curves.setdefault(name, []).append((int(row["step"]), value))
    return curves
