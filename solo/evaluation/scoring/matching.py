"""Which predicted boxes of an image have found an object, by pycocotools."""

import contextlib
import io
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval, Params

from solo.data.sources.targets import ImageBoxes
from solo.inference.dense import Detections

IOU_THRESHOLDS = Params("bbox").iouThrs  # 0.5 to 0.95
FALSE, HIT, IGNORED = range(3)  # a box in a crowd is ignored


class Matches(NamedTuple):
    """Of M predicted boxes, and of G true objects that are no crowds."""

    classes: np.ndarray  # (M,)
    confidences: np.ndarray  # (M,)
    marks: np.ndarray  # (M, IOU_THRESHOLDS) `FALSE`, `HIT` or `IGNORED`
    true_classes: np.ndarray  # (G,)
    found_with: np.ndarray  # (G,) the confidence of the box that hit it at IoU 0.5, or -1
    taken_for: np.ndarray  # (G,) the class of the surest box of another class on it
    taken_with: np.ndarray  # (G,) that box's confidence, or -1


def match(truth: ImageBoxes, found: Detections) -> Matches:
    """Every predicted box counts, where COCO's own setting stops at 100 of a class."""
    marks = np.full((len(found.classes), len(IOU_THRESHOLDS)), FALSE, np.int8)
    found_with, taken_with = np.full((2, len(truth.classes)), -1.0)
    taken_for = np.zeros(len(truth.classes), np.int64)
    if len(found.classes) and len(truth.classes):
        ious = mask.iou(_xywh(found.corners), _xywh(truth.corners), truth.is_crowd.astype(np.uint8))
        overlaps = ious >= IOU_THRESHOLDS[0]
        is_same = found.classes[:, None] == truth.classes
        for result in _evaluated(truth, found, overlaps & is_same):
            boxes, objects = (np.array(result[key], np.int64) - 1 for key in ("dtIds", "gtIds"))
            marks[boxes] = np.where(result["dtIgnore"], IGNORED, result["dtMatches"] > 0).T
            finders = result["gtMatches"][0].astype(np.int64)
            found_with[objects[finders > 0]] = found.confidences[finders[finders > 0] - 1]
        others = np.where(overlaps & ~is_same, found.confidences[:, None], -1.0)
        taken_for, taken_with = found.classes[others.argmax(0)], others.max(0)
    of_objects = (
        each[~truth.is_crowd] for each in (truth.classes, found_with, taken_for, taken_with)
    )
    return Matches(found.classes.astype(np.int32), found.confidences, marks, *of_objects)


def _evaluated(truth: ImageBoxes, found: Detections, may_match: np.ndarray) -> list[dict[str, Any]]:
    """pycocotools tries each box on each object of a category in Python, which takes seconds for a
    full image. So each cluster of boxes and objects that `may_match` becomes a category."""
    boxes, objects = np.flatnonzero(may_match.any(1)), np.flatnonzero(may_match.any(0))
    if not len(boxes):
        return []
    clusters = np.arange(may_match.shape[1])
    for row in may_match[may_match.sum(1) > 1]:
        clusters[np.isin(clusters, clusters[row])] = clusters[row].min()
    with contextlib.redirect_stdout(io.StringIO()):
        evaluator = COCOeval(
            _coco(objects, truth.corners, clusters, "iscrowd", truth.is_crowd),
            _coco(boxes, found.corners, clusters[may_match.argmax(1)], "score", found.confidences),
            "bbox",
        )
        evaluator.params.areaRng = [[0, np.inf]]
        evaluator.params.maxDets = [len(boxes)]
        evaluator.evaluate()
    return list(evaluator.evalImgs)


def _coco(
    rows: np.ndarray, corners: np.ndarray, categories: np.ndarray, key: str, values: np.ndarray
) -> COCO:
    """One image. An annotation's id is its row plus 1, since 0 means no match."""
    columns = (rows + 1, _xywh(corners[rows]), categories[rows], values[rows])
    annotations = [
        {"id": number, "image_id": 0, "bbox": box, "area": 1, "category_id": category, key: value}
        for number, box, category, value in zip(*(c.tolist() for c in columns), strict=True)
    ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": 0}],
        "categories": [{"id": category} for category in np.unique(categories[rows]).tolist()],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco


def _xywh(corners: np.ndarray) -> np.ndarray:
    corners = corners.astype(np.float64)
    return np.concatenate([corners[:, :2], corners[:, 2:] - corners[:, :2]], axis=1)
