"""The report of `solo curate`, with contact sheets."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from solo import run_files
from solo.data.decode.decoder import Decoder
from solo.data.sources.base import Source
from solo.reports.galleries import Gallery, Tile
from solo.reports.rendering import write_page
from solo.reports.thumbnails import thumbnail

_MOST_SHOWN = 200  # images on a sheet
_MOST_OF_A_GROUP = 12
_NEXT_STEP = (
    "Look through the sheets below. Then train with `data.train_path=keep.csv`, and label the "
    "images in `pick.csv` first."
)
_SHEETS = {  # each one's title and text
    "leaks": (
        "Copies among the validation images",
        "Red captions mark validation and test images. The others are not kept.",
    ),
    "duplicates": (
        "Near-duplicates",
        "The framed images are kept: the best of each group, and of each label in it.",
    ),
    "outliers": ("Outliers", "The images that are least like any other. They are kept."),
    "pick": ("To label next", "The most typical image of each cluster."),
}


@dataclass(frozen=True)
class Found:
    """Positions among the images. Those from `count` on are of `--val`."""

    count: int
    is_held_out: np.ndarray  # for each image
    duplicates: list[np.ndarray]
    leaks: np.ndarray  # (L, 2): a training image, and its held-out copy
    outliers: np.ndarray
    pick: np.ndarray
    keep: np.ndarray


def write_report(folder: Path, source: Source, found: Found, decoder: Decoder) -> None:
    is_kept = np.zeros(len(source), bool)
    is_kept[found.keep] = True

    def tile(index: int, marks_kept: bool) -> Tile:
        path = source.name(index)
        style = "query" if marks_kept and is_kept[index] else ""
        if found.is_held_out[index]:
            style = "other"
        name = [*source.classes, ""][source.label(index)]
        return Tile(thumbnail(source, index, decoder), path, f"{name}\n{path}".strip(), style)

    within = [group for group in found.duplicates if not found.is_held_out[group].any()]
    groups = {
        "leaks": list(found.leaks[:, ::-1]),
        "duplicates": within,
        "outliers": [found.outliers],
        "pick": [found.pick],
    }
    galleries = []
    for name, (title, text) in _SHEETS.items():
        most = _MOST_OF_A_GROUP if name == "duplicates" else _MOST_SHOWN
        tiles: list[list[Tile | None]] = []
        for group in filter(len, groups[name]):
            if sum(map(len, tiles)) >= _MOST_SHOWN:
                break
            tiles.append([tile(index, name == "duplicates") for index in group[:most].tolist()])
        shown, count = sum(map(len, tiles)), sum(map(len, groups[name]))
        more = f" These are {shown} of {count:,} images." * (shown < count)
        if tiles:
            galleries.append(Gallery(name, title, text + more, tiles))
    figures = {
        "Images": found.count,
        "Groups of near-duplicates": len(found.duplicates),
        "Copies of validation images": len(found.leaks),
        "Images to train on": int((~found.is_held_out[found.keep]).sum()),
    }
    write_page(
        folder / run_files.REPORT,
        "curation.html",
        title="Curation",
        headline=_headline(found),
        next_step=_NEXT_STEP,
        figures=figures,
        galleries=galleries,
    )


def _headline(found: Found) -> str:
    given = int((~found.is_held_out[: found.count]).sum())
    kept = int((~found.is_held_out[found.keep]).sum())
    if kept == given:
        return f"Keep all {given:,} training images. None was found to be a needless copy."
    return (
        f"Keep {kept:,} of the {given:,} training images. The rest are copies of images that are "
        "kept, or of validation images."
    )
