"""Images' sizes, and what to do where an annotation states another."""

import contextlib
import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from solo import storage
from solo.data import prefetch
from solo.data.decode.decoder import Decoder, UnreadableImage
from solo.data.decode.formats import ORIENTATION
from solo.data.sources.base import Source
from solo.errors import DataError
from solo.progress import activity

SLACK = 1.5  # pixels by which rounding, or counting from 1, may take a box over the edge
_MANY_BOXES = 20
_FAR_OUTSIDE = 1.1  # times the image's side
# The EXIF orientations that reverse x, and those that reverse y, after any swap of the two.
_REVERSE_X, _REVERSE_Y = (2, 3, 6, 7), (3, 4, 7, 8)


class Frame(NamedTuple):
    """An upright image's size, and the picture in whose pixels its annotation is."""

    height: int
    width: int
    stated_height: int
    stated_width: int
    turn: int  # the EXIF orientation that makes that picture upright


def frame_of(images: Source, index: int) -> Frame:
    """For an annotation that was made on the upright image."""
    height, width, _ = _measured(images, index)
    return Frame(height, width, height, width, 1)


def _measured(images: Source, index: int) -> tuple[int, int, int]:
    """The upright height and width, and the orientation. Of most files only the header is read."""
    name = images.name(index)
    is_local = not storage.is_url(name) and storage.is_file(name)
    content = None if is_local else images.stored(index)
    if is_local or isinstance(content, bytes):
        with (
            contextlib.suppress(Exception),  # the decoder will cope, or say what is wrong
            io.BytesIO(content) if isinstance(content, bytes) else storage.open(name) as file,
        ):
            image = Image.open(file, formats=["JPEG", "PNG", "BMP", "WEBP"])
            exif = Image.Exif()
            exif.load(image.info.get("exif", b""))
            turn = exif.get(ORIENTATION, 1)
            turn = turn if turn in range(1, 9) else 1
            return (*image.size, turn) if turn > 4 else (image.height, image.width, turn)
    height, width = images.read(index, Decoder()).shape[:2]
    return height, width, 1


def measure(images: Source, positions: np.ndarray) -> np.ndarray:
    """(N, 3) heights, widths and orientations. They are 0 at other positions, and if unreadable."""
    found = np.zeros((len(images), 3), np.int64)
    with activity("Reading the images' sizes") as work:
        for index in prefetch.each(images, positions):
            work.detail = f"{index:,} of {len(images):,}"
            with contextlib.suppress(UnreadableImage):
                found[index] = _measured(images, index)
    return found


def with_stored_sizes(real: np.ndarray, stated: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """`stated`, and where it is 0, the size before the EXIF rotation if only that fits the boxes.

    The arguments are those of `settle`.
    """
    rows = np.flatnonzero(~stated.all(1) & (real[:, 2] > 4))
    sizes, stored = real[rows, :2], real[rows, 1::-1]
    if (reach[rows] > _FAR_OUTSIDE * sizes).any() and (reach[rows] <= stored + SLACK).all():
        stated = stated.copy()
        stated[rows] = stored
    return stated


def settle(
    images: Source, real: np.ndarray, stated: np.ndarray, reach: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, dict[str, str]]:
    """Each image's `Frame` as a row; and by their names, what became of those with another size.

    Args:
        images: the collection.
        real: from `measure`.
        stated: (N, 2) the heights and widths in the annotations, or 0.
        reach: (N, 2) how far down and to the right the boxes of each image go.
        counts: (N,) of those boxes.
    """
    sizes, turns = real[:, :2], real[:, 2]
    frames = np.concatenate([sizes, sizes, np.ones((len(real), 1), np.int64)], axis=1)
    differs = (stated != sizes).any(1) & stated.all(1) & sizes.all(1)
    fits_file, fits_stated = ((reach <= each + SLACK).all(1) for each in (sizes, stated))
    is_swapped = differs & ~_have_one_shape(stated, sizes) & _have_one_shape(stated[:, ::-1], sizes)
    is_turned = is_swapped & (turns > 4)
    others = differs & ~is_swapped
    # One tool wrote all sizes of a kind, so one box that does not fit them speaks for all.
    is_misstated = np.zeros(len(real), bool)
    is_sure = ~differs
    for kind in (is_turned, is_swapped & ~is_turned, others):
        if fits_file[kind].all() and not fits_stated[kind].all():
            is_misstated |= kind
    is_sure |= is_misstated | is_turned
    is_smaller = (sizes < 0.8 * stated).any(1) & others
    if not (fits_file[is_smaller].all() and counts[is_smaller].sum() >= _MANY_BOXES):
        is_sure |= others & (_have_one_shape(stated, sizes) | ~fits_file[others].all())
    if not is_sure.all():
        index = int(is_sure.argmin())
        raise DataError(
            f"{images.name(index)} is {_in_words(sizes[index])} px, but its annotation says "
            f"{_in_words(stated[index])} ({(~is_sure).sum():,} images differ so), and the boxes do "
            "not show which size they are in. Use the images that were annotated or, if the boxes "
            "are right as they stand, correct the sizes in the annotations."
        )
    is_moved = differs & ~is_misstated
    frames[is_moved, 2:4] = stated[is_moved]
    frames[is_moved & is_turned, 4] = turns[is_moved & is_turned]
    # No size shows a half turn, a mirroring, or a turn of a square. But a tool that ignored all
    # the tags which sizes do show has ignored these too.
    would_show = (turns > 4) & ~_have_one_shape(sizes, sizes[:, ::-1])
    if would_show.any() and (is_moved & is_turned)[would_show].all():
        frames[turns > 1, 4] = turns[turns > 1]
    remarks = {}
    for index in np.flatnonzero(differs).tolist():
        how = "turned by its EXIF tag" if is_turned[index] else "scaled"
        remarks[images.name(index)] = (
            f"{_in_words(sizes[index])}, but annotated as {_in_words(stated[index])}, so its boxes "
            f"are {'taken as they stand' if is_misstated[index] else how}"
        )
    return frames, remarks


def _have_one_shape(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Whether one size is a multiple of the other, but for rounding."""
    gap = np.abs(first[:, 0] * second[:, 1] - first[:, 1] * second[:, 0])
    return np.asarray(gap <= np.maximum(first.max(1), second.max(1)))


def _in_words(size: np.ndarray) -> str:
    return f"{size[1]}×{size[0]}"


def upright(corners: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """(M, 4) corners in the images' own pixels, from those in the (M, 5) `frames`' stated ones."""
    is_moved = (frames[:, :2] != frames[:, 2:4]).any(1) | (frames[:, 4] > 1)
    own, turns = frames[is_moved], frames[is_moved, 4]
    points = corners[is_moved].reshape(-1, 2, 2) / own[:, None, [3, 2]]
    points[turns > 4] = points[turns > 4][..., ::-1]
    for axis, flipped in enumerate((_REVERSE_X, _REVERSE_Y)):
        points[np.isin(turns, flipped), :, axis] *= -1
        points[np.isin(turns, flipped), :, axis] += 1
    moved = corners.copy()
    moved[is_moved] = (np.sort(points, axis=1) * own[:, None, [1, 0]]).reshape(-1, 4)
    return moved


def turned_mask(values: np.ndarray, turn: int) -> np.ndarray:
    """As `upright`, for a mask on the stored pixels."""
    values = values.T if turn > 4 else values
    return values[:: -1 if turn in _REVERSE_Y else 1, :: -1 if turn in _REVERSE_X else 1]
