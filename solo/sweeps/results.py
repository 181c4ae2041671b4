"""A sweep's results: results.csv, the table over seeds, the curves and the comparison report."""

import contextlib
import re
import statistics
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from solo import outputs, run_files, storage, upgrade
from solo.errors import log
from solo.serialization import write_csv
from solo.sweeps import metrics
from solo.sweeps.definition import Point, Sweep
from solo.sweeps.settings import FINISHED as FINISHED
from solo.sweeps.settings import Result, Setting, cell, settings_of
from solo.terminal import printable

COMMAND = "solo sweep"
TABLES = ("table.csv", "table.md", "table.tex")
CURVES = "curves"

Row = dict[str, Any]


def write(plan: Sweep, folder: Path) -> tuple[list[Row], str]:
    """Returns the rows, the best first, and the table."""
    results = [_result(point, folder) for point in plan.points]
    measured = {name for result in results for name in result.metrics}
    own = metrics.own_scores(result.summary for result in results)
    metric = metrics.ranking(plan.rank_by, measured, own)

    def order(values: list[float]) -> tuple[bool, float]:
        return metrics.order(metric, statistics.fmean(values) if values else None)

    settings = sorted(settings_of(results), key=lambda setting: order(setting.values(metric)))
    results.sort(key=lambda result: metrics.order(metric, result.metrics.get(metric or "")))
    keys = list(dict.fromkeys(key for point in plan.points for key in point.values))
    rows = [
        _row(result, keys, place if metric in result.metrics else None)
        for place, result in enumerate(results, 1)
    ]
    columns = list(dict.fromkeys(name for row in rows for name in row))
    with _results_file(folder) as output:
        write_csv(output.draft, [columns, *([*map(row.get, columns)] for row in rows)])
    is_uneven = any(result.summary.get("val_is_uneven") for result in results)
    shown = metrics.tabulated(metric, measured, is_uneven, own)
    if caution := metrics.caution(metric, [point.cfg for point in plan.points]):
        log.warning(caution)
    _write_tables(settings, shown, metric, caution, folder)
    started = [result.folder for result in results if run_files.has_started(result.folder)]
    if started:
        from solo.reports.page import write_comparison
        from solo.sweeps.curves import figures

        with outputs.folder(folder / CURVES, COMMAND) as output:
            for name, text in figures(settings):
                storage.write_text(output.draft / name, text)
        write_comparison(started, folder / run_files.REPORT)
    return rows, _for_terminal(settings, shown)


def point_file(folder: Path, point: str, extension: str) -> Path:
    """A point's config (yaml), what the sweep stated of it (json), or its output (log).

    `error` holds the last words of a point that failed, until it starts again.
    """
    return folder / "points" / f"{point}.{extension}"


def check_folder(folder: Path) -> None:
    """Raise, before any point runs, if one of the results could not be written."""
    if not storage.is_folder(folder):
        return
    from solo.reports.page import page_file

    files = [_results_file(folder), page_file(folder / run_files.REPORT)]
    files += [outputs.file(folder / name, COMMAND) for name in TABLES]
    if storage.exists(folder / CURVES):
        files.append(outputs.folder(folder / CURVES, COMMAND))
    with contextlib.ExitStack() as stack:
        for each in files:
            stack.enter_context(each)


def _results_file(folder: Path) -> AbstractContextManager[outputs.Output]:
    return outputs.file(folder / "results.csv", COMMAND, unrecorded=upgrade.is_results_of_a_sweep)


def _result(point: Point, folder: Path) -> Result:
    summary = run_files.read_summary(folder / point.name)
    last_words = point_file(folder, point.name, "error")
    has_failed = not summary and storage.is_file(last_words)
    error = storage.read_text(last_words).strip() if has_failed else None
    return Result(point, folder / point.name, summary, error)


def _row(result: Result, keys: list[str], place: int | None) -> Row:
    values = result.point.values
    row = {key: cell(values[key]) if key in values else None for key in keys}
    row |= {"status": result.status, "run_dir": str(result.folder), "error": result.error}
    row |= {"place": place, "collapsed": result.has_collapsed or None}
    return row | {name: value for name, value in result.metrics.items() if name not in row}


def _write_tables(
    settings: list[Setting], shown: list[str], metric: str | None, caution: str, folder: Path
) -> None:
    from solo.reports.tables import Cell, Column, Score, Table

    own = metrics.own_scores(run.summary for setting in settings for run in setting.finished)
    order = f"Ranked by {metric}." if metric else "Their order means nothing."
    notes = [f"Mean ± standard deviation over the finished seeds. {order} {caution}".rstrip()]
    statuses = [setting.status(shown) for setting in settings]
    is_clean = all(re.fullmatch(rf"(\d+ )?{FINISHED}", status) for status in statuses)
    for file in TABLES:
        titles = metrics.for_paper(metric, shown, own) if ".tex" in file else {n: n for n in shown}
        columns = [Column(key) for key in settings[0].cells]
        for name, title in titles.items():
            best: Any = "lowest" if metrics.lower_is_better(name) else "highest"
            columns.append(Column(title, best if metrics.has_a_best(name, metric) else None))
        columns += [Column("seeds"), Column("status")]
        rows: list[list[Cell]] = []
        for setting, status in zip(settings, statuses, strict=True):
            scores = [Score.mean_of(v) if v else None for v in map(setting.values, titles)]
            rows.append([*setting.cells.values(), *scores, len(setting.finished), status])
        end = -1 if is_clean and ".csv" not in file else None  # readers then need no `status`
        with outputs.file(folder / file, COMMAND) as output:
            Table(columns[:end], [row[:end] for row in rows], notes).write(output.draft)


def _for_terminal(settings: list[Setting], shown: list[str]) -> str:
    cells = [["", *settings[0].cells, *shown, "status"]]
    for place, setting in enumerate(settings, 1):
        values = ("" if value is None else str(value) for value in setting.cells.values())
        spreads = map(_spread, map(setting.values, shown))
        cells.append([f"{place}.", *map(printable, values), *spreads, setting.status(shown)])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(printable("  ".join(map(str.ljust, r, widths)).rstrip()) for r in cells)


def _spread(values: list[float]) -> str:
    deviation = f" ± {statistics.stdev(values):.2g}" if values[1:] else ""
    return f"{statistics.fmean(values):.4g}{deviation}" if values else ""
