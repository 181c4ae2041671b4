"""The report of `solo evaluate --task anomaly`."""

import os
import re
from collections.abc import Callable
from pathlib import Path, PurePath

import numpy as np
from PIL import Image, ImageFilter

from solo import run_files, storage
from solo.data.sources.base import Source
from solo.evaluation.anomaly.detectors import Detector
from solo.evaluation.anomaly.results import AnomalyEvaluation
from solo.evaluation.anomaly.scoring import Scoring
from solo.inference.anomaly_maps import PALETTE, heat_map
from solo.reports.galleries import Gallery, Tile
from solo.reports.rendering import write_page
from solo.reports.thumbnails import thumbnail
from solo.storage import Place

_SHOWN = 6  # images in a gallery
_IN_A_ROW = 3  # each beside its heat map
_SIDE = 256
_ABOVE_THE_LAST_THREE = r"/(?:[^/\s]+/)*?(?=[^/\s]+(?:/[^/\s]+){0,2}(?!\S))"  # of any other path
_OUTLINE = (40, 255, 120)
_LEGEND = {
    0: "a usual good patch",
    127: "just below the threshold",
    128: "above it",
    255: "far above",
}


def write_report(
    folder: Path,
    evaluation: AnomalyEvaluation,
    best: Detector,
    scoring: Scoring | None,
    sources: list[Source],
    places: list[Place],
) -> None:
    """`sources` are all images, and `places` the paths that were given for them."""
    ends = [source.name(index) for source in sources for index in (0, len(source) - 1)]
    folders = [os.path.dirname(name) for name in ends] + [*map(storage.absolute, places)]
    write_page(
        folder / run_files.REPORT,
        "anomaly.html",
        title="Evaluation: anomalies",
        evaluation=evaluation,
        short=_shortener(list(evaluation.decisions), folders),
        galleries=_galleries(best, scoring) if scoring else [],
    )


def _shortener(models: list[str], folders: list[str]) -> Callable[[str], str]:
    """For a page that is shared: it takes from a text all that lies above the inputs."""
    short = {f"{os.path.dirname(place)}/": "" for place in folders if os.path.dirname(place)}
    if paths := [model for model in models if os.path.isabs(model)]:
        common = os.path.commonpath([PurePath(path).parent.parent for path in paths])
        short |= {path: os.path.relpath(path, common) for path in paths}
    starts = "|".join(map(re.escape, sorted(short, key=len, reverse=True)))
    pattern = re.compile(rf"(?<!\S)(?:{starts}|{_ABOVE_THE_LAST_THREE})")
    return lambda text: pattern.sub(lambda found: short.get(found[0], ""), text)


def _galleries(best: Detector, scoring: Scoring) -> list[Gallery]:
    scores = best.scores
    rising = np.argsort(scores, kind="stable")
    is_defective = scoring.is_defective[rising]
    is_flagged = scores[rising] > best.spec.threshold
    chosen = {
        ("missed", "The worst missed defects", "The lowest scores first. Any mask is outlined."): (
            rising[is_defective & ~is_flagged]
        ),
        ("alarms", "The worst false alarms", "A sure mistake is often a wrong label."): (
            rising[~is_defective & is_flagged][::-1]
        ),
        ("found", "Defects that it found", "The highest scores first."): (
            rising[is_defective & is_flagged][::-1]
        ),
    }
    legend = [("#{:02x}{:02x}{:02x}".format(*PALETTE[n]), text) for n, text in _LEGEND.items()]
    galleries = []
    for words, indexes in chosen.items():
        tiles: list[Tile | None] = []
        for index in indexes[:_SHOWN].tolist():
            tiles += _tiles(best, scoring, index, scores[index])
        width = 2 * _IN_A_ROW
        tiles += [None] * (-len(tiles) % width)
        if rows := [tiles[start : start + width] for start in range(0, len(tiles), width)]:
            galleries.append(Gallery(*words, rows, colours=legend, tile_width=180))
    return galleries


def _tiles(best: Detector, scoring: Scoring, index: int, score: float) -> list[Tile]:
    source = scoring.val.source
    image = thumbnail(source, index, best.extractor.pipeline.decoder, _SIDE)
    heat = heat_map(best.patch_scores[index].view(best.grid), image.size[::-1], best.spec)
    blended = Image.blend(image, heat.convert("RGB"), 0.5)
    if (truth := scoring.truth_of_pixels(index)) is not None:
        mask = Image.fromarray(truth).convert("L").resize(image.size, Image.Resampling.BOX)
        mask = mask.point(lambda value: 255 if value else 0).filter(ImageFilter.MaxFilter(3))
        image.paste(_OUTLINE, mask=mask.filter(ImageFilter.FIND_EDGES))
    name = "/".join(PurePath(source.name(index)).parts[-2:])
    caption = f"{scoring.val.truth.kinds[index]}: score {score:.4g}"
    return [Tile(image, name, name, "wide"), Tile(blended, name, caption, "wide")]
