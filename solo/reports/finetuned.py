"""The pictures in the report of a run of `solo finetune`."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from solo.data import labelled
from solo.data.dataset import decoder_for, is_at_hand, open_sources
from solo.data.infer.mask_values import survey
from solo.data.sources.base import Source
from solo.data.sources.targets import Boxes, Masks
from solo.errors import DataError, without_logging
from solo.eval.findings import Findings, Mistake, marks, short_name
from solo.eval.mask_reading import TrainedClasses
from solo.inference.answers import open_predictor
from solo.reports import mistakes
from solo.reports.galleries import Gallery
from solo.reports.run import Run


def galleries(run: Run, val: Source | None, device: str, backbone: Any) -> list[Gallery]:
    """Its worst mistakes. Without the run's own `val`, those images are looked for again."""
    worst = Findings.of_summary(run.summary).worst
    if not worst:
        return []
    task = run.summary["task"]
    if val is None:
        val, worst = _found_again(run, labelled.KINDS[task], worst)
    if task not in ("segmentation", "detection"):
        return [mistakes.of_whole_images(val, worst, decoder_for(run.inputs()))]
    predictor = open_predictor(run.folder, device=device, workers=0, backbone=backbone)
    answers = mistakes.answers_again(predictor, val, worst)
    worst = [mistake for mistake in worst if mistake.index in answers]
    outputs = predictor.outputs
    if isinstance(targets := val.targets, Boxes):
        boxes = targets.with_names(list(dict.fromkeys([*outputs.names, *targets.names])))
        threshold = run.summary["threshold"]
        return [mistakes.of_boxes(val, worst, predictor.decoder, boxes, answers, threshold)]
    trained = TrainedClasses.of(outputs.names, outputs.mask_values, outputs.stated_mask_values)
    masks = cast(Masks, targets)
    read = {index: survey(masks.open(index), masks.name(index)) for index in answers}
    values = trained.read([found for found, _ in read.values()])
    known = {name: number for number, name in enumerate(outputs.names)}
    numbers = np.array([*(known.get(name, -1) for name in values.names), -1], np.int16)
    tables = dict(zip(read, values.tables, strict=True))

    def pair(index: int) -> tuple[np.ndarray, np.ndarray]:
        return numbers[tables[index]][read[index][1]], answers[index]

    return [mistakes.of_masks(val, worst, predictor.decoder, outputs.names, pair)]


def _found_again(run: Run, kind: str, worst: list[Mistake]) -> tuple[Source, list[Mistake]]:
    """The images among which the run validated, and the mistakes with their positions there."""
    cfg = run.inputs()
    if cfg.data.dataset == "custom" and not is_at_hand(cfg):
        raise DataError("data.train_path does not lead to the images.")
    with without_logging():  # the run has said all that
        train, val = open_sources(cfg, (None, None), True, kind)
    source = train if val is None else val
    labelled.prefer(source, kind)
    if labelled.kind_of(source, "data.val_path") != kind:
        raise DataError(f"The validation images no longer have {kind}.")
    wanted = {(mistake.image, mistake.digest) for mistake in worst}
    names = {name for name, _ in wanted}
    rows = [row for row in range(len(source)) if short_name(source, row) in names]
    places = {marks(source, row): row for row in rows}
    if lost := wanted - places.keys():
        raise DataError(f"The validation image {min(lost)[0]} is gone, or has changed.")
    return source, [replace(each, index=places[each.image, each.digest]) for each in worst]
