"""Which columns of a table hold boxes."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from solo.config.blocks.data import BoxFormat
from solo.data.sources.folders import is_image
from solo.data.sources.table_files import Row

_LEFT, _TOP = "xmin minx x1 x0 left xtl xleft", "ymin miny y1 y0 top ytl ytop"
_SIDES = "w width", "h height"
_LAYOUTS: tuple[tuple[BoxFormat, tuple[str, ...]], ...] = (
    ("xyxy", ("x0", "y0", "x1", "y1")),
    ("xyxy", (_LEFT, _TOP, "xmax maxx x2 right xbr xright", "ymax maxy y2 bottom ybr ybottom")),
    (
        "cxcywh",
        (
            "cx xc xcenter xcentre centerx centrex",
            "cy yc ycenter ycentre centery centrey",
            *_SIDES,
        ),
    ),
    ("xywh", (_LEFT, _TOP, *_SIDES)),
    ("auto", ("x", "y", *_SIDES)),
)
_OF_A_BOX = re.compile(r"^(b?box|boundingbox|roi|rect)(?=.)")
_UNIT = re.compile(r"(?<=.)(norm|normalized|normalised|rel|px|pct|percent)$")
_CELLS = "bbox bboxes box boxes boundingbox boundingboxes objects regionshapeattributes"
_IMAGES = (
    "filename filepath path imagepath imgpath imagename imgname imagefile imagefilename file "
    "image img imageid imgid patientid frame id name"
)
_LABELS = (
    "label classname labelname categoryname class category labels classes classlabel name object "
    "tag regionattributes classid categoryid labelid cls"
)
_NUMBER = re.compile(r"[\d.]+")
_HEADER_ROWS = 10


@dataclass(frozen=True)
class BoxColumns:
    """Positions in `header`. A box is in four columns, or any number of them are in one `cell`."""

    header: Sequence[str]
    layout: BoxFormat = "auto"
    numbers: tuple[int, ...] = ()
    cell: int | None = None
    in_percent: bool = False
    image: int | None = None
    label: int | None = None
    label_key: str = ""  # where the cells of `label` hold several attributes, as VIA's do
    crowd: int | None = None
    score: int | None = None
    size: tuple[int, int] | None = None  # of the image's height and width
    separator: str = ""
    first_line: int = 0  # below the header


def _plain(header: str) -> str:
    return re.sub(r"[\W_]", "", header.lower())


def _first(names: Sequence[str], wanted: str, taken: Iterable[int | None] = ()) -> int | None:
    free = {name: n for n, name in reversed(list(enumerate(names))) if n not in taken}
    return next((free[name] for name in wanted.split() if name in free), None)


def by_header(header: Sequence[str]) -> BoxColumns:
    """Also for the keys of an object in a cell. It has no `numbers` if they name no box."""
    return _by_header(tuple(header))


@functools.lru_cache(256)
def _by_header(header: tuple[str, ...]) -> BoxColumns:
    plain = [_plain(name) for name in header]
    bare = [_UNIT.sub("", _OF_A_BOX.sub("", name)) for name in plain]
    # Beside `bbox_width` or `w`, `width` is the image's.
    shadowed = [n for n, name in enumerate(plain) if name == bare[n] and bare.count(name) > 1]
    layout: BoxFormat = "auto"
    numbers: tuple[int, ...] = ()
    for its_layout, wanted in _LAYOUTS:
        found = [n for names in wanted if (n := _first(bare, names, shadowed)) is not None]
        if len(found) == 4:
            layout, numbers = its_layout, tuple(found)
            break
    if numbers and plain[numbers[0]] == "bboxx" and plain[numbers[2]] == "bboxwidth":
        layout = "xywh"  # as makesense.ai has it
    if {"x3", "y3", "x4", "y4"} <= set(bare):  # the points of a turned box, or landmarks
        numbers = ()
    height = _first(plain, "imageheight imgheight imgh imageh height", numbers)
    width = _first(plain, "imagewidth imgwidth imgw imagew width", numbers)
    return BoxColumns(
        header,
        layout,
        numbers,
        cell=None if numbers else _first(plain, _CELLS),
        in_percent=any(re.search("%|pct|percent", header[n].lower()) for n in numbers),
        label=_first(plain, _LABELS),
        crowd=_first(plain, "iscrowd crowd isgroupof"),
        score=_first(plain, "confidence score conf"),
        size=None if height is None or width is None else (height, width),
    )


def find_box_columns(samples: Mapping[str, Sequence[Row]]) -> BoxColumns | None:
    """From a table's first rows under each separator. None if it holds no boxes."""
    for separator, rows in samples.items():
        for number, (line, header) in enumerate(rows[:_HEADER_ROWS]):
            below = [cells for _, cells in rows[number + 1 :] if len(cells) == len(header)]
            if any(map(is_image, header)):
                break
            if len(header) > 1 and (found := _with_cells(by_header(header), below)):
                return replace(found, separator=separator, first_line=line + 1)
    for separator, rows in samples.items():
        if _is_retinanets([cells for _, cells in rows]):
            header = [str(number) for number in range(1, 7)]
            return BoxColumns(header, "auto", (1, 2, 3, 4), image=0, label=5, separator=separator)
    return None


def _with_cells(found: BoxColumns, rows: list[list[str]]) -> BoxColumns | None:
    columns = list(zip(*rows, strict=True))
    if not columns:
        return None
    if not found.numbers:
        holders = (n for n, cells in enumerate(columns) if any(map(_lists_boxes, cells)))
        cell = next(holders, None) if found.cell is None else found.cell
        if cell is None or not _may_hold_boxes(columns[cell]):
            return None
        found = replace(found, cell=cell)
    plain = [_plain(name) for name in found.header]
    named = [n for n, cells in enumerate(columns) if is_image(cells[0])]
    image = _first(plain, _IMAGES, set(range(len(plain))) - set(named) if named else ())
    image = named[0] if named and image is None else image
    return replace(found, image=image, label=_first(plain, _LABELS, [image, found.cell]))


def _may_hold_boxes(cells: Sequence[str]) -> bool:
    """A column `objects` may also list labels. The first images may all be empty."""
    are_empty = all(cell == "[]" or '"bbox":[]' in cell for cell in cells)
    return are_empty or any(len(_NUMBER.findall(cell[:2000])) >= 4 for cell in cells)


def _lists_boxes(cell: str) -> bool:
    """Whether it is a list of objects with keys such as `x` and `width`."""
    return cell.startswith("[{") and bool(by_header(re.findall(r"(\w+)['\"]:", cell[:500])).numbers)


def _is_retinanets(rows: list[list[str]]) -> bool:
    """No header, and rows of a path, four numbers and a class, which an empty image lacks."""
    filled = [cells for cells in rows if any(cells[1:])]
    return bool(filled) and all(
        len(cells) == 6
        and is_image(cells[0])
        and all(re.fullmatch(r"-?[\d.]+", cell) for cell in cells[1:5])
        and any(map(str.isalpha, cells[5]))
        for cells in filled
    )
