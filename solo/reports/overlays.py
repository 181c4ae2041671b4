"""Boxes and masks drawn on a picture, in one palette and with their classes' names."""

import colorsys
import functools
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

__all__ = ["colour_of", "draw_boxes", "draw_mask", "with_legend"]

Colour = tuple[int, int, int]

_GOLDEN = 0.381966  # of a turn, which keeps the hues of any number of classes apart
_FONT_SIZE = 12
_LINE = 15  # pixels that a line of text takes
_OPACITY = 0.5
_MOST_TAGGED = 0.1  # the share of a picture that the tags may take
_MOST_HIDDEN = 0.1  # the share of a box that a tag may cover


def colour_of(number: int) -> Colour:
    """The colour of the class at this position. Black text can be read on each."""
    saturation, value = ((0.65, 1.0), (0.45, 0.8), (0.7, 0.85))[number // 5 % 3]
    red, green, blue = colorsys.hsv_to_rgb((0.14 + number * _GOLDEN) % 1, saturation, value)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw_boxes(
    image: Image.Image,
    corners: np.ndarray,
    classes: Sequence[int] | np.ndarray,
    names: Sequence[str],
    notes: Sequence[str] | None = None,
    size: tuple[int, int] | None = None,
) -> Image.Image:
    """A copy of `image` in RGB, with each box and its class's name.

    A name that would hide a box or another name is left out, and a legend is then added below.

    Args:
        image: the picture, which may be a thumbnail.
        corners: (M, 4) xmin, ymin, xmax and ymax.
        classes: (M,) positions in `names`.
        names: of the classes.
        notes: for each box, text to put after its name, such as a confidence.
        size: the height and width of the image that `corners` are in, if that is not `image`'s.

    Example:
        draw_boxes(picture, np.array([[4, 4, 60, 40]]), [0], ["cat"], ["0.93"])
    """
    drawn = image.convert("RGB")
    pen = ImageDraw.Draw(drawn)
    height, width = size or (image.height, image.width)
    scale = [image.width / width, image.height / height] * 2
    boxes = (np.reshape(corners, (-1, 4)) * scale).round()
    numbers = [int(number) for number in classes]
    notes = notes or [""] * len(boxes)
    texts = [f"{names[n]} {note}".strip() for n, note in zip(numbers, notes, strict=True)]
    is_dense = sum(map(_width, texts)) * _LINE > _MOST_TAGGED * image.width * image.height
    is_dense = is_dense and len(boxes) > 1
    for (left, top, right, bottom), number in zip(boxes.tolist(), numbers, strict=True):
        outline = left, top, max(left, right - 1), max(top, bottom - 1)
        is_small = min(right - left, bottom - top) < _LINE
        pen.rectangle(outline, outline=colour_of(number), width=1 if is_small else 2)
    tags = np.zeros((0, 4))
    for box, number, text in zip(boxes, numbers, notes if is_dense else texts, strict=True):
        place = _free_place(box, _width(text), image.size, boxes, tags) if text else None
        if place is not None:
            _tag(pen, place[0], place[1], text, number)
            tags = np.vstack([tags, place])
    needs_legend = is_dense or len(tags) < len(boxes)
    return with_legend(drawn, sorted(set(numbers)), names) if needs_legend else drawn


def _free_place(
    box: np.ndarray, width: int, size: tuple[int, int], boxes: np.ndarray, tags: np.ndarray
) -> np.ndarray | None:
    """The corners for a tag above, inside or below `box`. None if it would hide something."""
    left = max(0, min(box[0], size[0] - width))
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    for top in (box[1] - _LINE, box[1], box[3]):
        place = np.array([left, top, left + width, top + _LINE])
        hides = (_overlaps(place, boxes) > _MOST_HIDDEN * areas).any() or _overlaps(
            place, tags
        ).any()
        if 0 <= top <= size[1] - _LINE and not hides:
            return place
    return None


def _overlaps(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The area that `box` shares with each of the `others`."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    return np.asarray(sides.clip(0).prod(1))


def draw_mask(
    image: Image.Image, classes: np.ndarray, names: Sequence[str], legend: bool = True
) -> Image.Image:
    """A copy of `image` in RGB, tinted by each pixel's class.

    Args:
        image: the picture, which may be a thumbnail.
        classes: (H, W) positions in `names`, at any size. Other values stay without a tint.
        names: of the classes.
        legend: name the classes that occur, in a strip that is added below the picture.

    Example:
        draw_mask(picture, np.zeros((30, 40), int), ["road"])
    """
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int)
        for new, old in zip((image.height, image.width), classes.shape, strict=True)
    )
    shown = classes[rows][:, columns].astype(np.int64)
    is_class = (shown >= 0) & (shown < len(names))
    palette = np.array([colour_of(number) for number in range(len(names))]).reshape(-1, 3)
    pixels = np.array(image.convert("RGB"))
    pixels[is_class] = (1 - _OPACITY) * pixels[is_class] + _OPACITY * palette[shown[is_class]]
    drawn = Image.fromarray(pixels)
    return with_legend(drawn, np.unique(shown[is_class]).tolist(), names) if legend else drawn


def with_legend(image: Image.Image, classes: Sequence[int], names: Sequence[str]) -> Image.Image:
    """`image` above the names of these `classes`, each on its colour. No name is cut short.

    Args:
        image: the picture.
        classes: positions in `names`.
        names: of all classes.

    Example:
        with_legend(picture, [0, 2], ["road", "car", "sky"])
    """
    width = max([image.width, *(_width(names[number]) for number in classes)])
    places = []
    left, top = 0, image.height + 2
    for number in classes:
        if left + _width(names[number]) > width:
            left, top = 0, top + _LINE + 2
        places.append((left, top))
        left += _width(names[number]) + 2
    whole = Image.new("RGB", (width, top + _LINE if places else image.height), "white")
    whole.paste(image)
    for number, place in zip(classes, places, strict=True):
        _tag(ImageDraw.Draw(whole), *place, names[number], number)
    return whole


@functools.cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Pillow's own font has only Latin letters."""
    for name in ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf"):
        try:
            return ImageFont.truetype(name, _FONT_SIZE - 1)
        except OSError:
            continue
    return ImageFont.load_default(_FONT_SIZE)


@functools.lru_cache(4096)
def _legible(text: str) -> str:
    """On one line, with the code of each character that the font lacks."""

    def shape(character: str) -> bytes:
        return bytes(_font().getmask(character))

    return "".join(
        c if c.isprintable() and (c.isascii() or shape(c) != shape("\uffff")) else ascii(c)[1:-1]
        for c in text
    )


def _width(text: str) -> int:
    return round(_font().getlength(_legible(text))) + 5


def _tag(pen: ImageDraw.ImageDraw, left: float, top: float, text: str, number: int) -> None:
    pen.rectangle((left, top, left + _width(text) - 1, top + _LINE - 1), colour_of(number))
    pen.text((left + 2, top), _legible(text), "black", _font())
