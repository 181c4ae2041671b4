"""Image formats, told apart by their first bytes. Each reader gives H×W×C samples at the file's
own depth: uint8, uint16 or float32."""

import io
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from solo.errors import extra

ORIENTATION = 0x0112
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
_DEEP_PPM = re.compile(rb"P6(?:\s|#.*\n)+(\d+)(?:\s|#.*\n)+(\d+)(?:\s|#.*\n)+(\d{4,5})\s")

SizeCheck = Callable[[int, int], None]  # of (height, width), called before any pixel is decoded


class Samples(NamedTuple):
    pixels: np.ndarray
    alpha: bool  # whether the last channel is opacity
    kind: str  # in words, for `solo check`


def read_samples(content: bytes, name: str, check: SizeCheck) -> Samples:
    if content.startswith(b"\x93NUMPY"):
        return _npy(content, check)
    if content[128:132] == b"DICM":
        return _dicom(content, name, check)
    if content[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
        return _tiff(content, check)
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
    return np.nan_to_num(array.astype(np.float32), nan=0, posinf=0, neginf=0, copy=False)


def bands_first(shape: tuple[int, ...]) -> bool:
    """An array does not say which axis holds its bands. It is taken to be the shorter end."""
    return len(shape) == 3 and shape[2] > 4 and shape[0] < shape[2] and shape[0] < shape[1]


def _npy(content: bytes, check: SizeCheck) -> Samples:
    file, npy = io.BytesIO(content), np.lib.format
    read_header = (
        npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    )
    shape, fortran, dtype = read_header(file)
    first = bands_first(shape)
    check(*(*shape, 1, 1)[first : first + 2])
    # From the bytes themselves, which cannot hold Python objects or ask for more memory.
    array = np.frombuffer(content, dtype, offset=file.tell()).reshape(
        shape, order="F" if fortran else "C"
    )
    return Samples(
        standard(np.moveaxis(array, 0, 2) if first else array), False, f"npy {dtype.name}"
    )


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    down, across = orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)
    return pixels[:: -1 if down else 1, :: -1 if across else 1]


def _tiff(content: bytes, check: SizeCheck) -> Samples:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as tiff:
        series = tiff.series[0]
        page: Any = series.keyframe
        check(page.imagelength, page.imagewidth)
        inverted, deep = page.photometric == 0, page.bitspersample > 8
        if page.photometric not in (1, 2) and not (deep and inverted):  # palette, CMYK, YCbCr, fax
            return _with_pillow(content, check)
        # Pages of one grey size are bands; of a colour document, only the first page is read.
        whole = page.samplesperpixel == 1 and len(series.shape) == 3 and series.shape[0] <= 512
        array, axes = (series.asarray(), series.axes) if whole else (page.asarray(), page.axes)
        array = np.moveaxis(array, (axes.index("Y"), axes.index("X")), (0, 1))
        if 1 < page.bitspersample < 8:
            array = array * np.uint8(255 // (2**page.bitspersample - 1))
        pixels = standard(array.reshape(*array.shape[:2], -1))
        if inverted:
            pixels = ~pixels if pixels.dtype.kind == "u" else -pixels
        colours = 3 if page.photometric == 2 else 1
        alpha = pixels.shape[2] == colours + 1 and tuple(page.extrasamples) in ((1,), (2,))
        pixels = _upright(pixels, int(page.tags.valueof(ORIENTATION, 1)))
        return Samples(pixels, alpha, f"TIFF {pixels.shape[2]} × {array.dtype.name}")


def _dicom(content: bytes, name: str, check: SizeCheck) -> Samples:
    pydicom = extra("pydicom", "dicom", f"The DICOM image {name}")
    dataset = pydicom.dcmread(io.BytesIO(content))
    check(dataset.Rows, dataset.Columns)
    middle = int(dataset.get("NumberOfFrames") or 1) // 2
    array = pydicom.pixels.pixel_array(dataset, index=middle)
    if dataset.PhotometricInterpretation == "MONOCHROME1":  # in which 0 is white
        array = (2**dataset.BitsStored - 1 if array.dtype.kind == "u" else -1) - array
    elif dataset.PhotometricInterpretation == "PALETTE COLOR":
        array = pydicom.pixels.apply_color_lut(array, dataset)
    if array.ndim == 2 and array.itemsize > 1:
        # Always in the modality's units, so that signed and unsigned scans of one kind agree.
        array = pydicom.pixels.apply_modality_lut(array, dataset).astype(np.float32)
    return Samples(standard(array), False, f"DICOM {dataset.BitsStored}-bit")


def _with_pillow(content: bytes, check: SizeCheck) -> Samples:
    image = Image.open(io.BytesIO(content))
    check(image.height, image.width)
    if image.format == "PNG" and content[24] == 16:  # Pillow would keep 8 bits of a colour
        from imagecodecs import png_decode

        pixels = _upright(standard(png_decode(content)), image.getexif().get(ORIENTATION, 1))
        return Samples(pixels, pixels.shape[2] % 2 == 0, "PNG 16-bit")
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


def trust_our_limit(max_pixels: int) -> None:
    """Pillow has a limit of its own, and warns at half of it."""
    if Image.MAX_IMAGE_PIXELS and max_pixels > 2 * Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = max_pixels


warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
