"""A segmentation mask's own values, which the decoder of images would turn into colours."""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from solo.data.decode.decoder import Decoder
from solo.data.decode.formats import Samples
from solo.errors import DataError

GAP = -(1 << 31)  # stands for NaN, infinity and all else that no whole number can hold
_FEW_VALUES = 32
_JPEG_TINT = 24  # how far compression can take a grey pixel's channels apart


class Mask(NamedTuple):
    values: np.ndarray  # H×W integers, or H×W×C for colours
    palette: np.ndarray | None = None  # (256, 3): the colours of `values`, if those are indexes
    nodata: float | None = None  # the value with which the file says that it marks gaps
    is_jpeg: bool = False
    names: dict[int, str] | None = None  # of its values, if it was drawn from polygons


def decode_mask(content: bytes | Samples, name: str) -> Mask:
    """From what `Source.stored` returns. A damaged file raises `UnreadableImage`."""
    samples = Decoder().samples(content, name) if isinstance(content, bytes) else content
    if isinstance(content, bytes) and samples.kind.endswith(" P"):
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        palette = np.zeros(3 * 256, np.uint8)
        colours = image.getpalette("RGB") or []
        palette[: len(colours)] = colours
        return Mask(np.array(image), palette.reshape(-1, 3))
    pixels = samples.pixels
    if samples.alpha:
        colours_say_nothing = (pixels[..., :-1] == pixels[0, 0, :-1]).all()
        is_cut_out = colours_say_nothing and (pixels[..., -1] != pixels[0, 0, -1]).any()
        pixels = pixels[..., -1:] if is_cut_out else pixels[..., :-1]
    if pixels.dtype.kind == "f":
        _refuse_fractions(pixels, name)
        pixels = np.where(np.abs(pixels) < -GAP, pixels.round(), GAP).astype(np.int64)
    is_jpeg = samples.kind.startswith("JPEG ")
    if np.ptp(pixels, axis=2).max() <= (_JPEG_TINT if is_jpeg else 0):
        pixels = pixels[..., pixels.shape[2] // 2]
    return Mask(pixels, None, samples.nodata, is_jpeg)


def _refuse_fractions(pixels: np.ndarray, name: str) -> None:
    """Soft edges are rounded, but a class such as 0.5 would be lost."""
    values, counts = np.unique(pixels[np.abs(pixels) < -GAP], return_counts=True)
    are_classes = (np.abs(values - values.round()) > 0.1) & (counts > 0.02 * pixels.size)
    if are_classes.any() and len(values) <= _FEW_VALUES:
        raise DataError(
            f"The mask {name} holds the value {values[are_classes][0]:g}. Save the masks with a "
            "whole number for each class."
        )
