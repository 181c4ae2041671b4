"""YOLO's text files, and the files that name their classes: `data.yaml` and `classes.txt`."""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import yaml

from solo.data.boxes import outlines
from solo.data.boxes.documents import (
    MALFORMED,
    UNSTATED,
    Document,
    Object,
    Record,
    class_name,
    extent,
    four,
    reason,
)
from solo.errors import DataError

YOLO = "YOLO text"
YAML = (".yaml", ".yml")
_NAME_LISTS = ("classes.txt", "labels.txt", "_darknet.labels")
_ROW = re.compile(r"^[ \t]*\d+(\.0*)?([ \t,]+-?[\d.][\d.e+-]*){4}", re.MULTILINE | re.IGNORECASE)


@dataclass(frozen=True)
class ClassList:
    path: str
    names: dict[str, str]  # by their numbers
    has_keypoints: bool = False

    @functools.cached_property
    def in_order(self) -> list[str]:
        """The names as one list, which the documents of all images share."""
        return list(self.names.values())

    def contradicts(self, other: "ClassList") -> bool:
        """Whether the two give some number different names."""
        return any(other.names.get(number, name) != name for number, name in self.names.items())


def is_class_list(path: str) -> bool:
    name = os.path.basename(path).lower()
    return name in _NAME_LISTS or name.endswith((".names", *YAML))


def read_yaml(text: str, path: str) -> dict[str, Any]:
    """Empty unless it is the `data.yaml` of Ultralytics. All values stay text, as `no` must."""
    try:
        whole = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        if re.search(r"^names\s*:", text, re.MULTILINE):
            raise DataError(f"Cannot read {path}: {' '.join(str(error).split())[:200]}.") from error
        return {}
    is_about_data = isinstance(whole, dict) and (
        "names" in whole or {"nc", "train"} <= whole.keys()
    )
    return whole if is_about_data else {}


def read_class_list(text: str, path: str) -> ClassList | None:
    whole = {}
    listed: Any = text.rstrip().splitlines()
    if path.lower().endswith(YAML):
        whole = read_yaml(text, path)
        listed = whole.get("names")
    if not (listed and isinstance(listed, list | dict)):
        return None
    entries = listed.items() if isinstance(listed, dict) else enumerate(listed)
    try:
        names = {str(int(number)): class_name(name) for number, name in entries if name != ""}
    except MALFORMED as error:
        raise DataError(f"{path}: `names` must be a list, or a name for each number.") from error
    return ClassList(path, names, "kpt_shape" in whole)


def read_rows(
    text: str, path: str, find_classes: Callable[[], ClassList | None]
) -> Document | None:
    """None for other text, such as a caption."""
    if text.strip() and not _ROW.search(text):
        return None
    classes = find_classes() if text.strip() else None
    objects = []
    for number, line in enumerate(text.splitlines(), 1):
        if cells := line.partition("#")[0].split():
            try:
                objects.append(_object(cells, classes))
            except MALFORMED as error:
                raise DataError(f"{path}, line {number}: {reason(error)}.") from error
    names = classes.in_order if classes else []
    return Document(path, YOLO, "cxcywh", [Record("", UNSTATED, objects)], True, None, names)


def _object(cells: list[str], classes: ClassList | None) -> Object:
    """A class and a box, with any confidence or keypoints after it; or a class and a polygon."""
    try:
        number, *values = map(float, cells)
    except ValueError:
        raise ValueError(
            "a row must be numbers with spaces between, as 0 0.5 0.5 0.2 0.1"
        ) from None
    if number < 0 or not number.is_integer():
        raise ValueError(f"{cells[0]} is not the number of a class")
    label = str(int(number))
    if classes and label not in classes.names:
        raise ValueError(f"{classes.path} has no class {label}. Its classes count from 0")
    label = classes.names[label] if classes else label
    if len(values) < 6 or (classes and classes.has_keypoints):
        return Object(label, four(values[:4]))
    # Each keypoint after a box is x, y and its visibility, which is 0, 1 or 2.
    has_keypoints = len(values) % 3 == 1 and {2} <= set(values[6::3]) <= {0, 1, 2}
    if len(values) % 2 or has_keypoints:
        raise ValueError(
            "this is neither a box nor a polygon. Keypoints need data.yaml's kpt_shape"
        )
    return Object(label, extent(values), False, outlines.of_polygons([values]), True)
