"""The report of `solo evaluate --task anomaly`."""

from pathlib import Path, PurePath

import numpy as np
from PIL import Image, ImageFilter

from solo import run_files
from solo.evaluation.anomaly.detectors import Detector
from solo.evaluation.anomaly.results import AnomalyEvaluation
from solo.evaluation.anomaly.scoring import Scoring
from solo.inference.anomaly_maps import PALETTE, heat_map
from solo.reports.galleries import Gallery, Tile
from solo.reports.rendering import write_page
from solo.reports.thumbnails import thumbnail

_SHOWN = 6  # images in a gallery
_IN_A_ROW = 3  # each beside its heat map
_SIDE = 256
_OUTLINE = (40, 255, 120)
_LEGEND = {
    0: "a usual good patch",
    127: "just below the threshold",
    128: "above it",
    255: "far above",
}


def write_report(
    folder: Path, evaluation: AnomalyEvaluation, best: Detector, scoring: Scoring | None
) -> None:
    write_page(
        folder / run_files.REPORT,
        "anomaly.html",
        title="Evaluation: anomalies",
        evaluation=evaluation,
        galleries=_galleries(best, scoring) if scoring else [],
    )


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
    return [Tile(image, name, name), Tile(blended, name, caption)]
