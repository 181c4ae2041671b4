"""COCO's JSON files, and telling them from LabelMe's and Label Studio's."""

import contextlib
import json
import math
import re
import sys
from typing import Any, NamedTuple

from solo.data.boxes import label_studio, labelme, outlines
from solo.data.boxes.documents import (
    MALFORMED,
    Document,
    Four,
    Object,
    Record,
    around_rotated,
    class_name,
    extent,
    four,
    is_true,
    reason,
    stated_size,
)
from solo.errors import DataError

COCO = "COCO JSON"
_KEYS = re.compile(r'"(images|annotations|categories|licenses|shapes)"\s*:')
_SIGNS = re.compile(r'"(bbox|segmentation|shape_type|(rectangle|polygon|ellipse)labels)"\s*:')


class _Annotation(NamedTuple):
    """Made while the file is parsed, since all annotations as dicts would take gigabytes."""

    image: str
    category: str
    box: Four
    is_crowd: bool
    outline: bytes
    is_extent: bool
    says_corners: bool  # its area or polygon fits `box` as corners, and not as COCO's numbers


def may_be_annotations(start: str) -> bool:
    return bool(_KEYS.search(start) or _SIGNS.search(start))


def read_json(text: str, path: str, with_outlines: bool) -> Document | None:
    """None for a file that is about something else, such as captions."""
    try:
        whole = json.loads(text, object_hook=lambda entry: _compact(entry, with_outlines))
        if isinstance(whole, list):
            return label_studio.read_tasks(whole, path) if '"original_width"' in text else None
        if isinstance(whole, dict) and "shapes" in whole and "imagePath" in whole:
            return labelme.read_shapes(whole, path)
        if isinstance(whole, dict) and "images" in whole and "annotations" in whole:
            return _coco(whole, path)
    except MALFORMED as error:
        if _SIGNS.search(text):
            raise DataError(f"Cannot read the annotations in {path}: {reason(error)}.") from error
    return None


def _id(value: Any) -> str:
    """7, 7.0 and "7" are one id."""
    return sys.intern(str(int(value) if isinstance(value, float) and value.is_integer() else value))


def _compact(entry: dict[str, Any], with_outlines: bool) -> Any:
    if "image_id" not in entry or not ("bbox" in entry or "segmentation" in entry):
        return entry
    try:
        shape, listed = entry.get("segmentation"), entry.get("bbox")
        outline = _outline(shape) if shape and (with_outlines or not listed) else b""
        box = outlines.corners_of(outline) if outline and not listed else four(listed or ())
        says_corners = bool(listed) and _says_corners(box, shape, entry.get("area"))
        is_crowd = is_true(entry.get("iscrowd", 0))
        if cvat := _cvat_attributes(entry):
            if isinstance(shape, dict):  # CVAT sets `iscrowd` for every brushed mask
                is_crowd = is_true(cvat.get("is_crowd"))
            box = _upright(box, float(cvat.get("rotation") or 0)) if listed else box
        ids = _id(entry["image_id"]), _id(entry["category_id"])
    except MALFORMED as error:
        raise ValueError(f"in the annotation {entry.get('id')}, {reason(error)}") from error
    return _Annotation(*ids, box, is_crowd, outline, not listed, says_corners)


def _cvat_attributes(entry: dict[str, Any]) -> dict[str, Any]:
    """Empty unless CVAT wrote this annotation, which it always gives the attribute `occluded`."""
    attributes = entry.get("attributes")
    return attributes if isinstance(attributes, dict) and "occluded" in attributes else {}


def _upright(box: Four, degrees: float) -> Four:
    """`around_rotated`, for a corner and a size."""
    x, y, width, height = box
    left, top, right, bottom = around_rotated((x, y, x + width, y + height), degrees)
    return (left, top, right - left, bottom - top) if degrees else box


def _says_corners(box: Four, shape: Any, area: Any) -> bool:
    left, top, right, bottom = box
    if not (0 < left < right and 0 < top < bottom):
        return False
    with contextlib.suppress(*MALFORMED):
        points = [value for polygon in shape for value in polygon]
        return math.dist(extent(points), box) < min(left, top, 2) / 2
    return isinstance(area, int | float) and math.isclose(area, (right - left) * (bottom - top))


def _outline(shape: Any) -> bytes:
    """A damaged one must not keep its box from being used."""
    try:
        if isinstance(shape, dict):
            return outlines.of_runs(shape)
        return outlines.of_polygons(shape if isinstance(shape[0], list) else [shape])
    except MALFORMED:
        return outlines.DAMAGED


def _coco(whole: dict[str, Any], path: str) -> Document | None:
    found = [each for each in whole["annotations"] if isinstance(each, _Annotation)]
    if not found and (whole["annotations"] or "categories" not in whole):
        return None  # captions, or panoptic segments
    if len(found) < len(whole["annotations"]):
        raise ValueError("some annotations have neither a `bbox` nor a `segmentation`")
    records: dict[str, Record] = {}
    for image in whole["images"]:
        name = str(image.get("file_name") or image.get("coco_url") or image["file_name"])
        size = stated_size(image.get("height"), image.get("width"))
        if records.setdefault(_id(image["id"]), Record(name, size, [])).image != name:
            raise ValueError(f"two images have the id {image['id']}")
    names = _categories(whole.get("categories") or [], {each.category for each in found})
    for each in found:
        if each.image not in records:
            raise ValueError(f"a box has the image_id {each.image}, which `images` lacks")
        if each.category not in names:
            raise ValueError(f"a box has the category_id {each.category}, which `categories` lacks")
        records[each.image].objects.append(
            Object(names[each.category], each.box, each.is_crowd, each.outline, each.is_extent)
        )
    are_corners = 2 * sum(each.says_corners for each in found) > len(found)
    return Document(
        path,
        COCO,
        "auto" if are_corners else "xywh",
        list(records.values()),
        is_relative=None,
        names=list(names.values()),
    )


def _categories(listed: list[dict[str, Any]], used: set[str]) -> dict[str, str]:
    """Their names by their ids, without Roboflow's parent of all classes or a background."""
    if not listed:
        return {number: number for number in sorted(used, key=lambda text: (len(text), text))}
    parents = {each.get("supercategory") for each in listed if _id(each["id"]) in used}
    names: dict[str, str] = {}
    for each in listed:
        number, name = _id(each["id"]), class_name(each["name"])
        is_no_class = name in parents or name.strip("_").lower() == outlines.BACKGROUND
        if (number in used or not is_no_class) and names.setdefault(number, name) != name:
            raise ValueError(f"two categories have the id {number}")
    return names
