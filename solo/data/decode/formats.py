"""Image formats, told apart by their first bytes. Each reader gives H×W×C samples at the file's
own depth: uint8, uint16 or float32."""

import contextlib
import io
import math
import re
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from PIL import Image, ImageOps

from solo.data.decode.dicom import read_dicom
from solo.errors import extra

ORIENTATION = 0x0112
GDAL_NODATA = 42113
_NPY = b"\x93NUMPY"
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_COLOUR_BANDS = 4  # an axis up to this long is no side of an image
_FEW_BANDS = 16
_LARGE_PIXELS = 80_000_000  # a little under Pillow's own limit
_MOST_BYTES_FOR_A_PIXEL = 16
_PILLOWS_LIMIT = threading.Lock()
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
_DEEP_PPM = re.compile(rb"P6(?:\s|#.*\n)+(\d+)(?:\s|#.*\n)+(\d+)(?:\s|#.*\n)+(\d{4,5})\s")

SizeCheck = Callable[[int, int], None]  # of (height, width), called before any pixel is decoded


class Samples(NamedTuple):
    pixels: np.ndarray
    alpha: bool  # whether the last channel is opacity
    kind: str  # in words, for `solo check`
    nodata: float | None = None  # the value with which the file says that it marks gaps
    doubt: str | None = None  # about which axis holds the bands, as a sentence for the user


def read_samples(content: bytes, name: str, check: SizeCheck, bands: int | None = None) -> Samples:
    """`bands` is how many are expected, which settles the axes of a bare array."""
    if content.startswith(_NPY):
        return _npy(content, check, bands)
    if content[128:132] == b"DICM":
        array, bits = read_dicom(content, name, check)
        return Samples(standard(array), False, f"DICOM {bits}-bit")
    if content.startswith(_TIFF):
        return _tiff(content, check, bands)
    if header := _DEEP_PPM.match(content[:1000]):
        width, height, most = map(int, header.groups())
        check(height, width)
        values = np.frombuffer(content, ">u2", height * width * 3, header.end()) * (65535 / most)
        return Samples(
            values.round().astype(np.uint16).reshape(height, width, 3), False, "PPM 16-bit"
        )
    if content[4:8] == b"ftyp" and content[8:12] in _HEIF_BRANDS and b"avif" not in content[:64]:
        extra("pillow_heif", "heic", f"The HEIC image {name}").register_heif_opener()
    return _with_pillow(content, check)


def standard(array: np.ndarray) -> np.ndarray:
    """Any array of samples as H×W×C in one of our three types, without losing a value."""
    array = array[..., None] if array.ndim == 2 else array
    if array.ndim != 3 or not array.size or array.dtype.kind not in "buif":
        raise ValueError(f"an array of shape {array.shape} and type {array.dtype} is not an image")
    if array.dtype.kind == "b":
        return array * np.uint8(255)
    if array.dtype.kind == "u" and array.itemsize <= 2:
        return array.astype(f"u{array.itemsize}", copy=False)
    with np.errstate(over="ignore"):  # float64's extremes mark gaps, and so does infinity
        return array.astype(np.float32)


def bands_first(shape: tuple[int, ...], bands: int | None = None) -> bool:
    """An array does not say which end holds its bands, so its shape has to.

    It is the end with the expected number of `bands`; else one with up to four; else the end
    beside a square; else the first axis if that is the shortest.
    """
    if len(shape) != 3:
        return False
    first, middle, last = shape
    if first != last and bands in (first, last):
        return first == bands
    if min(first, last) > _COLOUR_BANDS and first != last and middle in (first, last):
        return middle == last
    return last > _COLOUR_BANDS and first < last and first < middle


def doubt_about_bands(shape: tuple[int, ...], bands: int | None) -> str | None:
    """A question for the user, where the reading that `bands_first` rejects is as likely."""
    if len(shape) != 3 or bands in (shape[0], shape[2]) or len(set(shape)) < 3:
        return None
    chosen, other = (shape[0], shape[2]) if bands_first(shape) else (shape[2], shape[0])
    if chosen <= _FEW_BANDS and chosen < other:
        return None
    if other > _FEW_BANDS and 2 * chosen <= other:
        return None
    return (
        f"An array of shape {shape} does not say which axis holds its bands. Set data.channels to "
        f"{chosen} or to {other}."
    )


def from_array(array: np.ndarray, kind: str = "array", bands: int | None = None) -> Samples:
    """From an array with its bands at either end."""
    pixels = standard(np.moveaxis(array, 0, 2) if bands_first(array.shape, bands) else array)
    return Samples(pixels, False, f"{kind} {array.dtype.name}")


def read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, whether it is in Fortran order, and the type. The values come next in `file`."""
    if npy.read_magic(file) == (1, 0):
        return npy.read_array_header_1_0(file)
    return npy.read_array_header_2_0(file)


def _npy(content: bytes, check: SizeCheck, bands: int | None) -> Samples:
    file = io.BytesIO(content)
    shape, fortran, dtype = read_npy_header(file)
    first = bands_first(shape, bands)
    check(*(*shape, 1, 1)[first : first + 2])
    # From the bytes themselves, which cannot hold Python objects or ask for more memory.
    values = np.frombuffer(content, dtype, offset=file.tell())
    array = values.reshape(shape, order="F" if fortran else "C")
    return from_array(array, "npy", bands)._replace(doubt=doubt_about_bands(shape, bands))


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    down, across = orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)
    return pixels[:: -1 if down else 1, :: -1 if across else 1]


def _tiff(content: bytes, check: SizeCheck, bands: int | None) -> Samples:
    import tifffile

    # A TiffFile is in a reference cycle, which would keep the bytes until a full collection.
    with io.BytesIO(content) as file, tifffile.TiffFile(file) as tiff:
        series = tiff.series[0]
        page: Any = series.keyframe
        check(page.imagelength, page.imagewidth)
        inverted, deep = page.photometric == 0, page.bitspersample > 8
        if page.photometric not in (1, 2) and not (deep and inverted):  # palette, CMYK, YCbCr, fax
            return _with_pillow(content, check)
        # Pages of one grey size are bands; of a colour document, only the first page is read.
        is_stack = page.samplesperpixel == 1 and len(series.shape) == 3
        # tifffile saves a bare H×W×C array as H pages of W×C, and notes only its shape.
        is_bare = is_stack and series.kind == "shaped" and series.axes == "QYX"
        doubt = doubt_about_bands(series.shape, bands) if is_bare else None
        if is_bare and _pages_are_rows(series.shape, bands):
            check(*series.shape[:2])
            array, axes = series.asarray(), "YXS"
        elif is_stack and series.shape[0] <= 512:
            array, axes = series.asarray(), series.axes
        else:
            array, axes = page.asarray(), page.axes
        array = np.moveaxis(array, (axes.index("Y"), axes.index("X")), (0, 1))
        if 1 < page.bitspersample < 8:
            array = array * np.uint8(255 // (2**page.bitspersample - 1))
        pixels = standard(array.reshape(*array.shape[:2], -1))
        if inverted:
            pixels = ~pixels if pixels.dtype.kind == "u" else -pixels
        colours = 3 if page.photometric == 2 else 1
        alpha = pixels.shape[2] == colours + 1 and tuple(page.extrasamples) in ((1,), (2,))
        if alpha and tuple(page.extrasamples) == (2,):
            alpha = _is_cut_out(pixels[..., -1])
        pixels = _upright(pixels, int(page.tags.valueof(ORIENTATION, 1)))
        kind = f"TIFF {pixels.shape[2]} × {array.dtype.name}"
        mark = page.tags.valueof(GDAL_NODATA)
        nodata = float(mark.replace(",", ".")) if mark and not inverted else None
        return Samples(pixels, alpha, kind, nodata, doubt)


def _is_cut_out(band: np.ndarray) -> bool:
    """tifffile marks any fourth band as opacity, so it counts as that only if it is mostly opaque
    where it shows at all, or has one value throughout."""
    shown = np.count_nonzero(band)
    opaque = np.iinfo(band.dtype).max if band.dtype.kind == "u" else 1
    is_even = band.min() == band.max()
    return bool(shown and (is_even or 2 * np.count_nonzero(band == opaque) > shown))


def _pages_are_rows(shape: tuple[int, ...], bands: int | None) -> bool:
    return shape[0] != shape[2] and not bands_first(shape, bands)


def _with_pillow(content: bytes, check: SizeCheck) -> Samples:
    image = _header_with_pillow(io.BytesIO(content))
    check(image.height, image.width)
    if image.format == "PNG" and content[24] == 16:  # Pillow would keep 8 bits of a colour
        from imagecodecs import png_decode

        pixels = _upright(standard(png_decode(content)), image.getexif().get(ORIENTATION, 1))
        return Samples(pixels, pixels.shape[2] % 2 == 0, "PNG 16-bit")
    if image.height * image.width > (Image.MAX_IMAGE_PIXELS or _LARGE_PIXELS):
        with _without_pillows_limit():  # some formats look at it again
            image.load()
    return from_pillow(image)


def from_pillow(image: Image.Image) -> Samples:
    kind = f"{image.format or 'Pillow'} {image.mode}"
    image = ImageOps.exif_transpose(image)
    if image.mode in ("I", "F") or image.mode.startswith("I;"):
        array = np.asarray(image)
        fits = image.mode == "I" and array.min() >= 0 and array.max() < 2**16  # as PGM is opened
        return Samples(standard(array.astype(np.uint16) if fits else array), False, kind)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    alpha = image.has_transparency_data
    return Samples(standard(np.array(image.convert(mode + "A" * alpha))), alpha, kind)


@contextlib.contextmanager
def _without_pillows_limit() -> Iterator[None]:
    """`data.max_pixels` takes its place. It is a global, so it is lifted only for a moment."""
    with _PILLOWS_LIMIT:
        limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _header_with_pillow(file: IO[bytes]) -> Image.Image:
    is_icon = file.read(4) == b"\0\0\1\0"  # decoded as it is opened, so it needs Pillow's limit
    with contextlib.nullcontext() if is_icon else _without_pillows_limit():
        return Image.open(file)


def most_bytes(file: IO[bytes]) -> float:
    """How much of a file its image can account for, judged from the header alone."""
    start = file.read(132)
    file.seek(0)
    if start.startswith((_NPY, *_TIFF)) or start[128:] == b"DICM":
        return math.inf  # these hold any number of bands or frames
    image = _header_with_pillow(file)
    return image.height * image.width * _MOST_BYTES_FOR_A_PIXEL
