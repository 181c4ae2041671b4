"""XML files: PASCAL VOC's, as labelImg writes them too, and CVAT's."""

import math
from collections import Counter
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from solo.data.boxes import outlines
from solo.data.boxes.documents import (
    MALFORMED,
    Document,
    Object,
    Record,
    around_rotated,
    class_name,
    extent,
    four,
    reason,
    stated_size,
)
from solo.errors import DataError

CVAT = "CVAT XML"
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class _WithoutEntities(ElementTree.TreeBuilder):
    """Entities can expand to gigabytes, or name other files. No annotation tool declares any."""

    def doctype(self, *_: str) -> None:
        raise ValueError("it has a DOCTYPE, which solo does not read")


def read_xml(content: bytes, path: str) -> Document | None:
    """None for a file that is about something else."""
    try:
        parser = ElementTree.XMLParser(target=_WithoutEntities())
        parser.feed(content.lstrip())
        root = parser.close()
        if root.tag == "annotation":
            return _voc(root, path)
        if root.tag == "annotations":
            return _cvat(root, path)
    except (ElementTree.ParseError, *MALFORMED) as error:
        if b"<annotation" in content.replace(b"\0", b""):
            raise DataError(f"Cannot read the annotations in {path}: {reason(error)}.") from error
    return None


def _voc(root: Element, path: str) -> Document:
    objects = []
    for element in root.iterfind("object"):  # a <part> within one is no object
        corners = [element.findtext(f"bndbox/{name}") for name in _CORNERS]
        if None in corners:
            raise ValueError(f"an <object> has no <bndbox> with {', '.join(_CORNERS)}")
        numbers = four([str(text).replace(",", ".") for text in corners])
        degrees = float(element.findtext("attributes/attribute[name='rotation']/value") or 0)
        label = class_name(element.findtext("name"))
        objects.append(Object(label, around_rotated(numbers, degrees)))
    size = stated_size(root.findtext("size/height"), root.findtext("size/width"))
    record = Record(root.findtext("filename", "").strip(), size, objects)
    return Document(path, "VOC XML", "xyxy", [record], is_for_one_image=True)


def _cvat(root: Element, path: str) -> Document | None:
    if root.find("track") is not None:
        raise ValueError('it holds the tracks of a video. Export it as "CVAT for images"')
    records = []
    counts = Counter(image.attrib["name"] for image in root.iterfind("image"))
    for image in root.iterfind("image"):
        objects = [
            _shape(each) for each in image if each.tag in ("box", "polygon", "mask", "ellipse")
        ]
        size = stated_size(image.get("height"), image.get("width"))
        name = image.attrib["name"]
        if counts[name] > 1 and image.get("subset"):  # a project has a folder for each subset
            name = f"{image.attrib['subset']}/{name}"
        records.append(Record(name, size, objects))
    if not any(record.objects for record in records):
        return None
    names = [class_name(name.text) for name in root.iterfind("meta//labels/label/name")]
    return Document(path, CVAT, "xyxy", records, names=names)


def _shape(element: Element) -> Object:
    """Of a brushed mask or an ellipse, only the box is read."""
    label = class_name(element.get("label"))
    if element.tag == "polygon":
        points = list(map(float, element.attrib["points"].replace(";", ",").split(",")))
        return Object(label, extent(points), False, outlines.of_polygons([points]), True)
    if element.tag == "mask":
        x, y, width, height = four([element.attrib[k] for k in ("left", "top", "width", "height")])
        return Object(label, (x, y, x + width, y + height))
    degrees = float(element.get("rotation", 0))
    if element.tag == "box":
        corners = four([element.attrib[key] for key in ("xtl", "ytl", "xbr", "ybr")])
        return Object(label, around_rotated(corners, degrees))
    x, y, a, b = four([element.attrib[key] for key in ("cx", "cy", "rx", "ry")])
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    dx, dy = math.hypot(a * cos, b * sin), math.hypot(a * sin, b * cos)
    return Object(label, four([x - dx, y - dy, x + dx, y + dy]))
