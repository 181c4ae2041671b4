"""XML files: PASCAL VOC's, as labelImg writes them too, and CVAT's."""

import math
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from solo.data.boxes import outlines
from solo.data.boxes.documents import (
    MALFORMED,
    Document,
    Object,
    Record,
    class_name,
    extent,
    four,
    reason,
    stated_size,
)
from solo.errors import DataError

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
        objects.append(Object(class_name(element.findtext("name")), numbers))
    size = stated_size(root.findtext("size/height"), root.findtext("size/width"))
    record = Record(root.findtext("filename", "").strip(), size, objects)
    return Document(path, "VOC XML", "xyxy", [record], is_for_one_image=True)


def _cvat(root: Element, path: str) -> Document | None:
    if root.find("track") is not None:
        raise ValueError('it holds the tracks of a video. Export it as "CVAT for images"')
    records = []
    for image in root.iterfind("image"):
        objects = [
            _shape(each) for each in image if each.tag in ("box", "polygon", "mask", "ellipse")
        ]
        size = stated_size(image.get("height"), image.get("width"))
        records.append(Record(image.attrib["name"], size, objects))
    if not any(record.objects for record in records):
        return None
    names = [class_name(name.text) for name in root.iterfind("meta//labels/label/name")]
    return Document(path, "CVAT XML", "xyxy", records, names=names)


def _shape(element: Element) -> Object:
    """Of a brushed mask or an ellipse, only the box is read."""
    label = class_name(element.get("label"))
    if element.tag == "polygon":
        points = list(map(float, element.attrib["points"].replace(";", ",").split(",")))
        return Object(label, extent(points), False, outlines.of_polygons([points]), True)
    if element.tag == "mask":
        x, y, width, height = four([element.attrib[k] for k in ("left", "top", "width", "height")])
        return Object(label, (x, y, x + width, y + height))
    cos, sin = (
        abs(f(math.radians(float(element.get("rotation", 0))))) for f in (math.cos, math.sin)
    )
    if element.tag == "ellipse":
        x, y, a, b = four([element.attrib[key] for key in ("cx", "cy", "rx", "ry")])
        dx, dy = math.hypot(a * cos, b * sin), math.hypot(a * sin, b * cos)
    else:
        left, top, right, bottom = four([element.attrib[k] for k in ("xtl", "ytl", "xbr", "ybr")])
        x, y, a, b = (left + right) / 2, (top + bottom) / 2, (right - left) / 2, (bottom - top) / 2
        dx, dy = a * cos + b * sin, a * sin + b * cos
    return Object(label, four([x - dx, y - dy, x + dx, y + dy]))
