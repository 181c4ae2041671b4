"""Putting a report together."""

import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from solo import outputs, run_files, storage
from solo.data.dataset import is_at_hand, open_dataset
from solo.data.sources.base import Source
from solo.errors import ConfigError, DataError, SoloError, StorageError, log
from solo.eval.findings import SCORE_TITLES, Findings, score_text
from solo.reports import advice, charts, finetuned
from solo.reports.galleries import Gallery, galleries
from solo.reports.rendering import write_page
from solo.reports.run import Run
from solo.reports.sample import Sample
from solo.reports.verdict import Verdict
from solo.storage import Place, Places

_MAIN_CURVES = {
    "train_loss": "Loss",
    "val_knn_acc1": "kNN accuracy, %",
    "val_acc1": "Linear accuracy, %",
    "grad_norm": "Gradient norm",
    "train_teacher_entropy": "Entropy of the teacher's targets",
    "train_prototypes_used": "Prototypes in use",
    "effective_rank": "Effective rank of the batch",
    "embedding_std": "Spread of the features",
    "lr": "Learning rate",
    "images_per_second": "Images a second",
    "data_wait": "Share of the time spent waiting for data",
}
_COMPARED = ("val_knn_acc1", "val_acc1", "train_loss", "step")
_NO_PICTURES = "This report has no pictures, because the images or the backbone could not be read."


def report(folders: Places, out: Place | None = None, *, backbone: Any = None) -> Path:
    """Write one self-contained HTML page about a run, or comparing several.

    Args:
        folders: a run folder, or several. A sweep's folder stands for its runs.
        out: the page, ending in `.html`. By default it is report.html: in the folder if there is
            only one, or else in the working directory.
        backbone: as for `load_backbone`. A run of your own network has pictures only with it.

    Returns:
        The path of the page.

    Example:
        solo.report(["runs/byol", "runs/dino"], "comparison.html")
    """
    given = [storage.as_path(folder) for folder in storage.listed(folders)]
    found = list(dict.fromkeys(run for folder in given for run in _runs_in(folder)))
    if not found:
        raise ConfigError("Name at least one run folder.")
    if out and Path(out).suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"--out must end in .html, not {out}.")
    default = Path(run_files.REPORT) if given[1:] else given[0] / run_files.REPORT
    path = storage.output_path(out or default, "--out")
    if len(found) == 1:
        write_run_report(found[0], path, backbone=backbone)
    else:
        write_comparison(found, path)
    return path


def _runs_in(folder: Path) -> list[Path]:
    if run_files.has_started(folder):
        return [folder]
    names = sorted(storage.list_folder(folder, or_empty=True).folders)
    inside = [folder / name for name in names if run_files.has_started(folder / name)]
    if not inside:
        raise DataError(
            f"{folder} is not a run folder: it lacks {run_files.CONFIG} or {run_files.METRICS}."
        )
    return inside


def write_run_report(
    folder: Path,
    path: Path,
    source: Source | None = None,
    device: str = "auto",
    backbone: Any = None,
    val: Source | None = None,
) -> tuple[Verdict, list[Gallery]]:
    """`backbone` is the user's own network, or its MODULE:FUNCTION, if the run trained one.

    `source` and `val` are the run's training and validation images, where they are open already.
    """
    drawn = []
    note = ""
    with page_file(path) as output:
        run = Run.read(folder)
        try:
            if run.is_finetuned:
                drawn = finetuned.galleries(run, val, device, backbone)
            else:
                sample = Sample(run, source or _training_images(run), device, backbone)
                run.measures += sample.measures()
                drawn = galleries(sample)
        except (SoloError, RuntimeError) as error:  # the latter when a device runs out of memory
            if type(error) is StorageError:  # the images are there, and the next try may get them
                raise
            if storage.exists(output.path) and 'class="gallery' in storage.read_text(output.path):
                raise DataError(
                    f"{output.path} has pictures that cannot be drawn again, so it stays. {error} "
                    "Give --out for a report without them."
                ) from error
            note = _NO_PICTURES
            log.warning("%s %s", note, error)
        title = str(run.tree.get("name"))
        content = {"galleries": drawn, "note": note, "findings": Findings.of_summary(run.summary)}
        _write(
            output.draft, [run], title=title, run=run, next_step=advice.next_step(run), **content
        )
    return run.verdict, drawn


def page_file(path: Path) -> AbstractContextManager[outputs.Output]:
    return outputs.file(path, "solo report", unrecorded=_is_a_runs_own_page)


def _is_a_runs_own_page(path: Path) -> bool:
    """Whether solo left this page in a run's or a sweep's folder."""
    start = storage.read_range(path, 0, 2048)
    is_marked = re.search(rb'<meta name="generator" content="solo \d[^ "]*"', start)
    return bool(is_marked and path.name == run_files.REPORT and _runs_in(path.parent))


def _training_images(run: Run) -> Source:
    cfg = run.inputs()
    if cfg.data.dataset in ("custom", "imagenet", "imagenet100") and not is_at_hand(cfg):
        raise DataError("data.train_path does not lead to the images.")
    return open_dataset(cfg).train


def write_comparison(folders: list[Path], path: Path) -> None:
    each = [Run.read(folder) for folder in folders]
    settings = [run.keys for run in each]
    keys = dict.fromkeys(key for values in settings for key in values if key != "name")
    rows = {key: [values.get(key, "") for values in settings] for key in keys}
    differing = {key: row for key, row in rows.items() if len(set(map(repr, row))) > 1}
    wanted = dict.fromkeys([*_scores_of_finetuned(each), *_COMPARED])
    compared = [name for name in wanted if any(name in run.curves for run in each)]
    title = f"{len(each)} run{'s' * (len(each) > 1)} compared"
    headline, next_step = advice.of_comparison(each, _labels(each))
    content = {"headline": headline, "next_step": next_step, "differing": differing}
    with page_file(path) as output:
        _write(output.draft, each, title=title, compared=compared, **content)


def _labels(each: list[Run]) -> list[str]:
    names = [run_files.absolute_path(run.folder).name for run in each]
    return names if len(set(names)) == len(names) else [str(run.folder) for run in each]


def _scores_of_finetuned(each: list[Run]) -> dict[str, str]:
    """Their titles, a headline first."""
    logged = {name for run in each if run.is_finetuned for name in run.curves}
    return {
        name: title + ", %" * score_text(name, 0).endswith("%")
        for name, words in SCORE_TITLES.items()
        if name in logged
        for title in [words if words[1].isupper() else words[0].upper() + words[1:]]
    }


def _write(path: Path, each: list[Run], **content: Any) -> None:
    scores = _scores_of_finetuned(each)
    titles = scores | _MAIN_CURVES | scores
    names = dict.fromkeys([*titles, *(name for run in each for name in run.curves)])
    drawn = [
        charts.chart(titles.get(name, name), name, curves)
        for name in names
        if name not in ("step", "epoch")
        if (curves := {n: run.curves[name] for n, run in enumerate(each) if name in run.curves})
    ]
    write_page(
        path,
        "page.html",
        runs=each,
        labels=_labels(each),
        curves=[chart for chart in drawn if chart.metric in titles],
        more_curves=[chart for chart in drawn if chart.metric not in titles],
        names=titles,
        score_text=score_text,
        frame=charts,
        **content,
    )
