"""Label Studio's exports, whose regions are in percent of the image's sides."""

import math
from typing import Any

from solo.data.boxes import outlines
from solo.data.boxes.documents import (
    UNSTATED,
    Document,
    Object,
    Record,
    class_name,
    extent,
    four,
)
from solo.data.sources.folders import is_image

LABEL_STUDIO = "Label Studio JSON"
# `labels` is for a project in which the classes are set apart from the drawing tools.
_LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels")


def read_tasks(tasks: list[dict[str, Any]], path: str) -> Document:
    """Read the full JSON export, or the one called JSON-MIN.

    An image's last annotation counts. A task that nobody has finished has no record.
    """
    records = {}
    for task in tasks:
        if "data" in task:
            done = [each for each in task["annotations"] if not each.get("was_cancelled")]
            if not done:
                continue
            regions = [each | each.get("value", {}) for each in done[-1]["result"]]
        else:
            regions = [each for v in task.values() if isinstance(v, list) for each in v]
        image = _image_of(task.get("data", task))
        objects = [object_of(each) for each in regions if isinstance(each, dict)]
        records[image] = Record(image, UNSTATED, list(filter(None, objects)))
    return Document(path, LABEL_STUDIO, "xyxy", list(records.values()), is_relative=True)


def _image_of(data: dict[str, Any]) -> str:
    """Each project names this field as it likes."""
    texts = list(map(str, data.values()))
    return str(data["image"]) if "image" in data else next(filter(is_image, texts), texts[0])


def is_region(entry: dict[str, Any]) -> bool:
    """Whether this object in a table's cell is from Label Studio."""
    return any(key in entry for key in _LABEL_KEYS[:-1]) or {"labels", "original_width"} <= set(
        entry
    )


def object_of(region: dict[str, Any]) -> Object | None:
    """A rectangle, a polygon or an ellipse. None for other regions, such as keypoints."""
    key = next((key for key in _LABEL_KEYS if key in region), None)
    if not key or region.keys().isdisjoint(("points", "height", "radiusX")):
        return None
    label = class_name(next(iter(region[key]), None))
    if "points" in region:
        points = [float(value) / 100 for point in region["points"] for value in point]
        return Object(label, extent(points), False, outlines.of_polygons([points]), True)
    is_ellipse = "radiusX" in region
    keys = ("x", "y", "radiusX", "radiusY") if is_ellipse else ("x", "y", "width", "height")
    x, y, width, height = (n / 100 for n in four([region[k] for k in keys]))
    # A rectangle turns about its first corner, and an ellipse about its centre, which is (x, y).
    angle = math.radians(region.get("rotation") or 0)
    aspect = (region["original_width"] or 1) / (region["original_height"] or 1) if angle else 1
    cos, sin = math.cos(angle), math.sin(angle)
    across = width * cos, -height * sin / aspect  # how far each side reaches along x
    down = width * sin * aspect, height * cos
    if is_ellipse:
        dx, dy = math.hypot(*across), math.hypot(*down)
        return Object(label, four([x - dx, y - dy, x + dx, y + dy]), is_extent=True)
    points = [
        value
        for a, b in ((0, 0), (1, 0), (1, 1), (0, 1))
        for value in (x + a * across[0] + b * across[1], y + a * down[0] + b * down[1])
    ]
    return Object(label, extent(points), is_extent=True)
