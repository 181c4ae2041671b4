"""A predictor's worst mistakes as pictures, with the truth beside its answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from solo.data.decode.decoder import Decoder
from solo.data.sources.base import Source, Subset
from solo.data.sources.targets import Boxes
from solo.eval.findings import Mistake, short_name
from solo.inference.answers import OpenPredictor
from solo.inference.dense import Detections
from solo.reports.galleries import Gallery, Tile
from solo.reports.overlays import colour_of, draw_boxes, draw_mask
from solo.reports.thumbnails import thumbnail

_IN_A_ROW = 8
_MASK_SIDE = 360
_BOX_SIDE = 540


def answers_again(
    predictor: OpenPredictor, val: Source, worst: Sequence[Mistake]
) -> dict[int, Any]:
    """For those few images, by position."""
    predictor = replace(predictor, trained_side=None)  # so that it does not warn of their size
    predictor.extractor.is_quiet = True
    rows = np.array(sorted(mistake.index for mistake in worst))
    answers = predictor.answers(Subset(val, rows), "the worst images") if worst else ()
    return {int(rows[place]): answer for place, answer in answers}


def of_whole_images(val: Source, worst: Sequence[Mistake], decoder: Decoder) -> Gallery:
    tiles: list[Tile | None] = [
        Tile(
            thumbnail(val, mistake.index, decoder),
            short_name(val, mistake.index),
            f"{mistake.truth} → {mistake.prediction}",
        )
        for mistake in worst
    ]
    tiles += [None] * (-len(tiles) % _IN_A_ROW)
    rows = [tiles[first : first + _IN_A_ROW] for first in range(0, len(tiles), _IN_A_ROW)]
    text = "The label, and then the answer. A sure mistake is often a wrong label."
    return Gallery("mistakes", "The worst mistakes", text, rows)


def of_masks(
    val: Source,
    shown: Sequence[Mistake],
    decoder: Decoder,
    names: list[str],
    masks: Callable[[int], tuple[np.ndarray, np.ndarray]],
) -> Gallery:
    """`masks` gives an image's true and predicted classes, as positions in `names`."""
    rows: list[list[Tile | None]] = []
    present: set[int] = set()
    for mistake in shown:
        image = thumbnail(val, mistake.index, decoder, _MASK_SIDE)
        name = short_name(val, mistake.index)
        rows.append([Tile(image, name, name)])
        captions = mistake.truth, mistake.prediction
        for classes, caption in zip(masks(mistake.index), captions, strict=True):
            rows[-1].append(Tile(draw_mask(image, classes, names, legend=False), name, caption))
            present.update(np.unique(classes).tolist())
    colours = [
        ("#{:02x}{:02x}{:02x}".format(*colour_of(number)), name)
        for number, name in enumerate(names)
        if number in present
    ]
    text = "The worst image comes first. Pixels without a colour are ignored."
    return Gallery("masks", "Predicted masks", text, rows, colours=colours, tile_width=380)


def of_boxes(
    val: Source,
    worst: Sequence[Mistake],
    decoder: Decoder,
    boxes: Boxes,
    answers: Mapping[int, Detections],
    threshold: float,
) -> Gallery:
    """The classes of `answers` are positions in the names of `boxes`, the targets of `val`."""
    rows: list[list[Tile | None]] = []
    for mistake in worst:
        found = answers[mistake.index]
        truth = boxes.of(mistake.index, *found.shape)
        image = _enlarged(thumbnail(val, mistake.index, decoder, _BOX_SIDE))
        is_sure = found.confidences >= threshold
        crowds = ["(crowd)" * is_crowd for is_crowd in truth.is_crowd.tolist()]
        chances = [f"{confidence:.2f}" for confidence in found.confidences[is_sure]]
        labelled, predicted = (
            draw_boxes(image, corners, classes, boxes.names, notes, found.shape)
            for corners, classes, notes in (
                (truth.corners, truth.classes, crowds),
                (found.corners[is_sure], found.classes[is_sure], chances),
            )
        )
        name = short_name(val, mistake.index)
        left = Tile(labelled, name, f"{name}: {mistake.truth}")
        rows.append([left, Tile(predicted, name, mistake.prediction)])
    text = (
        f"The labels, and beside them the boxes with a confidence of {threshold:.2f} or more. A "
        "sure false box is often an object that nobody has labelled."
    )
    return Gallery("boxes", "The worst mistakes", text, rows, tile_width=_BOX_SIDE)


def _enlarged(image: Image.Image) -> Image.Image:
    """So that the names do not hide a small image."""
    factor = _BOX_SIDE / max(image.size)
    return image.resize((round(image.width * factor), round(image.height * factor)))
