"""JSON files: COCO's, LabelMe's and Label Studio's."""

import contextlib
import json
import math
import re
import sys
from typing import Any, NamedTuple

from solo.data.boxes import outlines
from solo.data.boxes.documents import (
    MALFORMED,
    UNSTATED,
    Document,
    Four,
    Object,
    Record,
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
_SIGNS = re.compile(r'"(bbox|segmentation|shape_type|rectanglelabels)"\s*:')
_CIRCLE_POINTS = 64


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
            return _label_studio(whole, path) if '"original_width"' in text else None
        if isinstance(whole, dict) and "shapes" in whole and "imagePath" in whole:
            return _labelme(whole, path)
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
        ids = _id(entry["image_id"]), _id(entry["category_id"])
    except MALFORMED as error:
        raise ValueError(f"in the annotation {entry.get('id')}, {reason(error)}") from error
    return _Annotation(*ids, box, is_crowd, outline, not listed, says_corners)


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


def _labelme(whole: dict[str, Any], path: str) -> Document:
    objects = []
    for shape in whole["shapes"]:
        points = [float(value) for point in shape["points"] for value in point]
        kind = shape.get("shape_type") or "polygon"
        if kind == "circle":
            radius = math.dist(points[:2], points[2:])
            angles = [2 * math.pi * n / _CIRCLE_POINTS for n in range(_CIRCLE_POINTS)]
            x, y = points[:2]
            points = [
                v for a in angles for v in (x + radius * math.cos(a), y + radius * math.sin(a))
            ]
        if kind in ("rectangle", "polygon", "circle", "mask"):
            outline = b"" if kind == "rectangle" else outlines.of_polygons([points])
            objects.append(Object(class_name(shape["label"]), extent(points), False, outline, True))
    size = stated_size(whole.get("imageHeight"), whole.get("imageWidth"))
    record = Record(str(whole["imagePath"]), size, objects)
    return Document(path, "LabelMe JSON", "xyxy", [record], is_for_one_image=True)


def _label_studio(tasks: list[dict[str, Any]], path: str) -> Document:
    """Its own export, or that called JSON-MIN. A task that nobody has finished has no record."""
    records = []
    for task in tasks:
        if "data" in task:
            done = [each for each in task["annotations"] if not each.get("was_cancelled")]
            if not done:
                continue
            regions = [each | each.get("value", {}) for each in done[-1]["result"]]
        else:
            regions = [each for v in task.values() if isinstance(v, list) for each in v]
        data = task.get("data", task)
        image = data["image"] if "image" in data else next(iter(data.values()))
        objects = [region_of(each) for each in regions if isinstance(each, dict)]
        records.append(Record(str(image), UNSTATED, list(filter(None, objects))))
    return Document(path, "Label Studio JSON", "xyxy", records, is_relative=True)


def region_of(region: dict[str, Any]) -> Object | None:
    """One of Label Studio's rectangles or polygons, which are in percent."""
    if "polygonlabels" in region:
        points = [float(value) / 100 for point in region["points"] for value in point]
        label = class_name(region["polygonlabels"][0])
        return Object(label, extent(points), False, outlines.of_polygons([points]), True)
    if "rectanglelabels" not in region:
        return None
    x, y, width, height = (
        n / 100 for n in four([region[k] for k in ("x", "y", "width", "height")])
    )
    angle = math.radians(region.get("rotation") or 0)
    aspect = region["original_width"] / (region["original_height"] or 1) if angle else 1
    cos, sin = math.cos(angle), math.sin(angle)
    points = [
        value
        for dx, dy in ((0, 0), (width, 0), (width, height), (0, height))
        for value in (x + dx * cos - dy * sin / (aspect or 1), y + dx * sin * aspect + dy * cos)
    ]
    return Object(class_name(region["rectanglelabels"][0]), extent(points), is_extent=True)
