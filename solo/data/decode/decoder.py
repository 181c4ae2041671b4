"""The one reader of images, for training, evaluation and every command."""

import os
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

from solo.config.schema import MAX_PIXELS
from solo.data.augment.draws import LUMA
from solo.data.decode import formats
from solo.errors import DataError
from solo.files import Place

EXTENSIONS = tuple(
    f".{name}"
    for names in (
        "jpg jpeg jpe jfif png ppm pgm pbm bmp tif tiff webp gif avif jp2",
        "npy dcm dicom heic heif",
    )
    for name in names.split()
)


class UnreadableImage(DataError):
    """One image cannot be used. A run goes on without it."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name, self.reason = name, reason

    def __str__(self) -> str:
        return f"Cannot read the image {self.name}: {self.reason}."


class Picture(NamedTuple):
    """An image whose pixels are decoded on request. Until then its size is a guess, unless it is
    an upright JPEG.

    `decode(most)` returns H×W×C pixels and how many times smaller than the image they are: at
    most `most`, and 1 where the format cannot save time that way.
    """

    height: int
    width: int
    decode: Callable[[float], tuple[np.ndarray, int]]


@dataclass(frozen=True)
class Decoder:
    channels: int | None = None  # None: three for grey and colour, and else all the bands
    max_pixels: int = MAX_PIXELS

    def open(self, content: bytes, name: str) -> Picture:
        fast = self._plain_jpeg(content, name) if self.channels in (None, 1, 3) else None
        width, height = 1, 1
        if content.startswith(b"\x89PNG") and len(content) > 24:
            width, height = (min(max(n, 1), 2**20) for n in struct.unpack_from(">II", content, 16))
        return fast or Picture(
            height, width, lambda _: (self.fitted(self.samples(content, name), name), 1)
        )

    def wrap(self, samples: formats.Samples, name: str) -> Picture:
        pixels = self.fitted(samples, name)
        return Picture(pixels.shape[0], pixels.shape[1], lambda _: (pixels, 1))

    def samples(self, content: bytes, name: str) -> formats.Samples:
        formats.trust_our_limit(self.max_pixels)
        try:
            return formats.read_samples(content, name, lambda h, w: self._check_size(h, w, name))
        except DataError:
            raise
        except Image.DecompressionBombError as error:
            raise self._too_large(name) from error
        except Image.UnidentifiedImageError as error:
            reason = "it is in no known format" if content else "it is empty"
            raise UnreadableImage(name, reason) from error
        except MemoryError:
            raise
        except Exception as error:  # damage can surface in a decoder as nearly any kind of error
            raise UnreadableImage(name, str(error).split("\n")[0] or "it is damaged") from error

    def _check_size(self, height: int, width: int, name: str) -> None:
        if height * width > self.max_pixels:
            raise self._too_large(name)

    def _too_large(self, name: str) -> UnreadableImage:
        return UnreadableImage(name, f"it has more than data.max_pixels ({self.max_pixels:,})")

    def fitted(self, samples: formats.Samples, name: str) -> np.ndarray:
        """With the run's number of channels."""
        pixels = samples.pixels
        if samples.alpha and not pixels.shape[2] == self.channels in (2, 4):
            # What lies under a fully transparent pixel is arbitrary, and viewers show paper.
            white = 1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max
            pixels = np.where(pixels[..., -1:] == 0, pixels.dtype.type(white), pixels[..., :-1])
        has = pixels.shape[2]
        wanted = self.channels or (3 if has == 1 else has)
        if has == 1 and wanted == 3:
            pixels = pixels.repeat(3, axis=2)
        elif has == 3 and wanted == 1:
            grey = pixels @ (np.array(LUMA, np.float32) / sum(LUMA))[:, None]
            pixels = grey if pixels.dtype.kind == "f" else grey.round().astype(pixels.dtype)
        elif has != wanted:
            raise UnreadableImage(name, f"it has {has} channels, and data.channels is {wanted}")
        return np.require(pixels, requirements=["C", "W", "A"])

    def _plain_jpeg(self, content: bytes, name: str) -> Picture | None:
        """The fast case: an upright RGB or grey JPEG."""
        if not content.startswith(b"\xff\xd8"):
            return None
        try:
            height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
            if colours in ("CMYK", "YCCK") or _is_turned(content):
                return None
        except Exception:  # the slow reader will cope, or say what is wrong
            return None
        self._check_size(height, width, name)
        space = "GRAY" if self.channels == 1 else "RGB"

        def decode(most: float) -> tuple[np.ndarray, int]:
            reduction = 8 if most >= 8 else 4 if most >= 4 else 2 if most >= 2 else 1
            rows, columns = -(-height // reduction), -(-width // reduction)
            try:
                pixels = simplejpeg.decode_jpeg(content, space, min_height=rows, min_width=columns)
                if pixels.shape[:2] == (rows, columns) and min(height, width) >= 16:
                    return pixels, reduction
            except ValueError:
                pass  # Pillow forgives harmless flaws that this decoder refuses
            return self.fitted(self.samples(content, name), name), 1

        return Picture(height, width, decode)


def _is_turned(content: bytes) -> bool:
    position = 2
    while content[position : position + 1] == b"\xff" and content[position + 1] != 0xDA:
        end = position + 2 + int.from_bytes(content[position + 2 : position + 4])
        if content[position + 4 : position + 10] == b"Exif\0\0":
            exif = Image.Exif()
            exif.load(content[position + 4 : end])
            return exif.get(formats.ORIENTATION, 1) != 1
        position = end
    return False


def read_file(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError as error:
        raise UnreadableImage(path, str(error.strerror).lower()) from error


def read_image(path: Place, channels: int | None = None) -> np.ndarray:
    """An image file as an upright H×W×C array, decoded as training decodes it.

    It is uint8, uint16 or float32, as the file is. Without `channels`, grey and colour images get
    three and others keep their bands.
    """
    name = os.fspath(path)
    return Decoder(channels).open(read_file(name), name).decode(1)[0]
