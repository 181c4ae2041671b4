"""The report of `solo curate`, with contact sheets."""

from dataclasses import dataclass
from pathlib import Path, PurePath

import numpy as np

from solo import runs
from solo.data.decode.decoder import Decoder
from solo.data.sources.base import Source
from solo.reports.galleries import Gallery, Tile
from solo.reports.rendering import is_page, write_page
from solo.reports.thumbnails import thumbnail

_KIND = "curate"
_COLUMNS = 10
_MOST_ROWS = 20


@dataclass(frozen=True)
class Found:
    """Positions among the images. Those from `first_val` on are validation images."""

    duplicates: list[np.ndarray]
    first_val: int
    outliers: np.ndarray
    pick: np.ndarray
    keep: np.ndarray

    @property
    def leaking(self) -> list[np.ndarray]:
        return [group for group in self.duplicates if group[-1] >= self.first_val]


def is_ours(folder: Path) -> bool:
    """Also of a command that was stopped before its report."""
    if (folder / runs.REPORT).exists():
        return is_page(folder / runs.REPORT, _KIND)
    return (folder / "duplicates.csv").read_text().startswith("group,path")


def write_report(folder: Path, source: Source, found: Found, decoder: Decoder) -> None:
    is_kept = np.zeros(len(source), bool)
    is_kept[found.keep] = True

    def sheet(name: str, title: str, text: str, rows: list[np.ndarray], marks: bool) -> Gallery:
        tiles: list[list[Tile | None]] = []
        for row in rows[:_MOST_ROWS]:
            tiles.append([])
            for index in row[:_COLUMNS].tolist():
                path = source.name(index)
                style = (
                    "other"
                    if index >= found.first_val
                    else "query" * bool(marks and is_kept[index])
                )
                tiles[-1].append(
                    Tile(thumbnail(source, index, decoder), path, PurePath(path).name, style)
                )
            tiles[-1] += [None] * (_COLUMNS - len(tiles[-1]))
        more = f" These are the first {_MOST_ROWS} rows." if len(rows) > _MOST_ROWS else ""
        return Gallery(name, title, text + more, tiles)

    def in_rows(indexes: np.ndarray) -> list[np.ndarray]:
        return [indexes[start : start + _COLUMNS] for start in range(0, len(indexes), _COLUMNS)]

    within = [group for group in found.duplicates if group[-1] < found.first_val]
    galleries = [
        sheet(
            "leaks",
            "Copies among the validation images",
            "Red captions mark validation images. The others are not kept.",
            [group[::-1] for group in found.leaking],
            marks=False,
        ),
        sheet(
            "duplicates",
            "Near-duplicates",
            "A group in each row. The framed image is kept.",
            within,
            marks=True,
        ),
        sheet(
            "outliers",
            "Outliers",
            "The images that are least like any other. They are kept.",
            in_rows(found.outliers),
            marks=False,
        ),
        sheet(
            "pick",
            "To label next",
            "The most typical image of each cluster.",
            in_rows(found.pick),
            marks=False,
        ),
    ]
    figures = {
        "Images": found.first_val,
        "Groups of near-duplicates": len(found.duplicates),
        "Groups that leak": len(found.leaking),
        "Images to train on": len(found.keep),
    }
    shown = [gallery for gallery in galleries if gallery.rows]
    write_page(
        folder / runs.REPORT,
        "curation.html",
        _KIND,
        title="Curation",
        figures=figures,
        galleries=shown,
    )
