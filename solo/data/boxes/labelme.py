"""LabelMe's JSON files, of which each is about one image."""

import math
from collections import defaultdict
from typing import Any

from solo.data.boxes import outlines
from solo.data.boxes.documents import Document, Object, Record, class_name, extent, stated_size

_WITH_OUTLINE = ("polygon", "circle")
_WITHOUT_OUTLINE = ("rectangle", "oriented_rectangle", "rotation", "mask")
_CIRCLE_POINTS = 64


def read_shapes(whole: dict[str, Any], path: str) -> Document:
    """Polygons with one label and one `group_id` are the parts of one object."""
    parts: dict[tuple[str, bool, object], list[list[float]]] = defaultdict(list)
    for number, shape in enumerate(whole["shapes"]):
        kind = shape.get("shape_type") or "polygon"
        if kind not in _WITH_OUTLINE + _WITHOUT_OUTLINE:  # a point or a line
            continue
        points = [float(value) for point in shape["points"] for value in point]
        has_outline = kind in _WITH_OUTLINE
        is_grouped = has_outline and shape.get("group_id") is not None
        group = f"group {shape['group_id']}" if is_grouped else number
        key = class_name(shape["label"]), has_outline, group
        parts[key].append(_circle(points) if kind == "circle" else points)
    objects = []
    for (label, has_outline, _), polygons in parts.items():
        box = extent([value for points in polygons for value in points])
        outline = outlines.of_polygons(polygons) if has_outline else b""
        objects.append(Object(label, box, False, outline, True))
    size = stated_size(whole.get("imageHeight"), whole.get("imageWidth"))
    record = Record(str(whole["imagePath"]), size, objects)
    return Document(path, "LabelMe JSON", "xyxy", [record], is_for_one_image=True)


def _circle(points: list[float]) -> list[float]:
    """The polygon of a circle, which is given as its centre and a point on it."""
    x, y = points[:2]
    radius = math.dist(points[:2], points[2:])
    angles = (2 * math.pi * n / _CIRCLE_POINTS for n in range(_CIRCLE_POINTS))
    return [v for a in angles for v in (x + radius * math.cos(a), y + radius * math.sin(a))]
