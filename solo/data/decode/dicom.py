"""DICOM. pydicom reads the file, and imagecodecs the kinds of JPEG that pydicom cannot."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np

from solo.errors import extra


def read_dicom(
    content: bytes, name: str, check: Callable[[int, int], None]
) -> tuple[np.ndarray, int]:
    """The middle frame, and its bit depth. Deep grey images are floats in the modality's units."""
    pydicom = extra("pydicom", "dicom", f"The DICOM image {name}")
    dataset = pydicom.dcmread(io.BytesIO(content))
    check(dataset.Rows, dataset.Columns)
    array = _middle_frame(pydicom, dataset)
    if dataset.PhotometricInterpretation == "MONOCHROME1":  # in which 0 is white
        array = (2**dataset.BitsStored - 1 if array.dtype.kind == "u" else -1) - array
    elif dataset.PhotometricInterpretation == "PALETTE COLOR":
        array = pydicom.pixels.apply_color_lut(array, dataset)
    if array.ndim == 2 and array.itemsize > 1:
        # Always in the modality's units, so that signed and unsigned scans of one kind agree.
        array = pydicom.pixels.apply_modality_lut(array, dataset).astype(np.float32)
    return array, dataset.BitsStored


def _middle_frame(pydicom: Any, dataset: Any) -> np.ndarray:
    import imagecodecs

    uid = pydicom.uid
    syntax = dataset.file_meta.TransferSyntaxUID
    frames = int(dataset.get("NumberOfFrames") or 1)
    is_deep_jpeg = syntax == uid.JPEGExtended12Bit and dataset.BitsStored > 8
    is_jpeg = is_deep_jpeg or syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1)
    if not is_jpeg and syntax not in uid.JPEGLSTransferSyntaxes:
        return pydicom.pixels.pixel_array(dataset, index=frames // 2)

    frame = pydicom.encaps.get_frame(dataset.PixelData, frames // 2, number_of_frames=frames)
    # With `out`, a stream that is larger than the header says is refused before it is decoded.
    is_grey = dataset.SamplesPerPixel == 1
    shape = (dataset.Rows, dataset.Columns) if is_grey else (dataset.Rows, dataset.Columns, 3)
    array = np.empty(shape, np.uint16 if dataset.BitsStored > 8 else np.uint8)
    if not is_jpeg:
        array = imagecodecs.jpegls_decode(frame, out=array)
    elif is_grey:
        array = imagecodecs.jpeg8_decode(frame, out=array)
    else:  # DICOM's header names the colour space, so the decoder must convert nothing
        array = imagecodecs.jpeg8_decode(frame, colorspace="RGB", outcolorspace="RGB", out=array)
    if dataset.PhotometricInterpretation.startswith("YBR_FULL"):
        return pydicom.pixels.convert_color_space(array, "YBR_FULL", "RGB")
    # JPEG knows no sign, and bits above the stored ones may hold anything.
    unused = 8 * array.itemsize - dataset.BitsStored
    kind = "i" if dataset.PixelRepresentation else "u"
    return (array << unused).view(f"{kind}{array.itemsize}") >> unused
