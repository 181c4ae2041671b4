"""The one reader of image files."""

import io
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image, ImageOps

from solo.errors import DataError

_ORIENTATION = 0x0112
_FAILURES = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)


class Picture(NamedTuple):
    """An image whose size is known, and whose pixels are decoded on request.

    `decode(most)` returns H×W×C pixels and how many times smaller than the image they are: at
    most `most`, and 1 where the format cannot save time that way.
    """

    height: int
    width: int
    decode: Callable[[float], tuple[np.ndarray, int]]


def from_array(pixels: np.ndarray) -> Picture:
    return Picture(pixels.shape[0], pixels.shape[1], lambda _: (pixels, 1))


def from_file(path: str) -> Picture:
    try:
        with open(path, "rb", buffering=0) as file:
            return from_bytes(file.read(), path)
    except OSError as error:
        raise DataError(f"Cannot read the image {path}: {error.strerror}.") from error


def from_bytes(content: bytes, name: str) -> Picture:
    return _plain_jpeg(content, name) or from_array(_with_pillow(content, name))


def _plain_jpeg(content: bytes, name: str) -> Picture | None:
    """The fast case: an upright RGB or grey JPEG."""
    if not content.startswith(b"\xff\xd8"):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
        if colours in ("CMYK", "YCCK") or _is_turned(content):
            return None
    except (*_FAILURES, KeyError):
        return None

    def decode(most: float) -> tuple[np.ndarray, int]:
        reduction = 8 if most >= 8 else 4 if most >= 4 else 2 if most >= 2 else 1
        shape = -(-height // reduction), -(-width // reduction)
        try:
            pixels = simplejpeg.decode_jpeg(content, min_height=shape[0], min_width=shape[1])
            if pixels.shape[:2] == shape:
                return pixels, reduction
        except ValueError:
            pass  # Pillow forgives harmless flaws that this decoder refuses
        return _with_pillow(content, name), 1

    return Picture(height, width, decode)


def _is_turned(content: bytes) -> bool:
    position = 2
    while content[position : position + 1] == b"\xff" and content[position + 1] != 0xDA:
        end = position + 2 + int.from_bytes(content[position + 2 : position + 4])
        if content[position + 4 : position + 10] == b"Exif\0\0":
            exif = Image.Exif()
            exif.load(content[position + 4 : end])
            return exif.get(_ORIENTATION, 1) != 1
        position = end
    return False


def _with_pillow(content: bytes, name: str) -> np.ndarray:
    try:
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        if image.mode in ("I", "F") or image.mode.startswith("I;"):
            raise DataError(f"{name} has more than 8 bits a channel, which solo does not read.")
        return np.array(image.convert("RGB"))
    except Image.UnidentifiedImageError as error:
        raise DataError(f"{name} is not an image, or is damaged.") from error
    except _FAILURES as error:
        raise DataError(f"Cannot decode the image {name}: {error}") from error


def read_image(path: str | os.PathLike[str]) -> np.ndarray:
    """An image file as an upright H×W×C array, decoded as training decodes it."""
    return from_file(os.fspath(path)).decode(1)[0]
