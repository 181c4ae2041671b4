"""Reading the masks of a segmentation set once, as class numbers."""

from typing import cast

import numpy as np

from solo.data.decode.decoder import UnreadableImage
from solo.data.sources.base import Source
from solo.data.sources.targets import Masks
from solo.errors import DataError
from solo.evaluation.storage import DiskArrays
from solo.progress import activity

_MOST_CLASSES = 1000
_COLOUR = 1 << 32  # marks a code as a colour, which lies in its three lowest bytes


class MaskSet:
    """The masks of one source. A code is a mask's value, or a colour as one number."""

    def __init__(self, source: Source, key: str) -> None:
        self.codes: list[np.ndarray] = []  # those in each mask, in rising order
        self.shapes: list[tuple[int, ...]] = []
        self._positions = DiskArrays()  # of each pixel in its mask's `codes`
        masks = cast(Masks, source.targets)
        seen: set[int] = set()
        with activity(f"Reading the masks of {key}") as work:
            for index in range(len(source)):
                work.detail = f"{index:,} of {len(source):,}"
                mask = masks.read(index)
                _check_size(source, index, mask)
                seen.update(self._add(mask, masks.name(index)).tolist())
                if len(seen) > _MOST_CLASSES:
                    raise DataError(
                        f"With {masks.name(index)}, the masks hold over {_MOST_CLASSES} different "
                        "values. Save them as PNG without smoothing, with one value for each class."
                    )

    def _add(self, mask: np.ndarray, name: str) -> np.ndarray:
        if mask.ndim == 3:
            if mask.shape[2] != 3 or mask.dtype != np.uint8:
                raise DataError(f"The mask {name} must have one channel, or three of 8 bits.")
            mask = mask.astype(np.int64) @ [1 << 16, 1 << 8, 1] + _COLOUR
        codes = np.unique(mask)
        dtype = np.min_scalar_type(len(codes))
        self._positions.append(np.searchsorted(codes, mask).astype(dtype))
        self.codes.append(codes.astype(np.int64))
        self.shapes.append(mask.shape)
        return self.codes[-1]

    @property
    def has_colours(self) -> bool:
        return any(codes[-1] >= _COLOUR for codes in self.codes)

    def use_colours(self) -> None:
        """Among colour masks, one that is all grey was read as one channel."""
        self.codes = [np.where(c < _COLOUR, c * 0x010101 + _COLOUR, c) for c in self.codes]

    def classes(self, index: int, known: np.ndarray) -> np.ndarray:
        """Each pixel's position in the sorted codes `known`, or their number if it is not there."""
        codes = self.codes[index]
        table = np.where(np.isin(codes, known), np.searchsorted(known, codes), len(known))
        return table[self._positions.read(index)]


def _check_size(source: Source, index: int, mask: np.ndarray) -> None:
    try:
        height, width = source.read(index).shape[:2]
    except UnreadableImage:
        return  # it is left out, with a warning, when the features are computed
    if mask.shape[:2] != (height, width):
        raise DataError(
            f"The mask {cast(Masks, source.targets).name(index)} is {mask.shape[1]} × "
            f"{mask.shape[0]} px, but its image {source.name(index)} is {width} × {height} px. "
            "Give each mask the size of its image."
        )


def stored_value(code: int) -> list[int]:
    """What a mask file holds for `code`: one value, or red, green and blue."""
    return list((code - _COLOUR).to_bytes(3)) if code >= _COLOUR else [code]


def code_of(value: int, colours: bool) -> int:
    """The code of a value of `--ignore-label`, which for colour masks is 0xRRGGBB."""
    return value + _COLOUR if colours else value


def name_of(code: int) -> str:
    return f"#{code - _COLOUR:06x}" if code >= _COLOUR else str(code)
