"""Reading the masks of a segmentation set once, as class numbers."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from solo.data.class_masks import surveyed
from solo.data.infer.mask_values import IGNORED, MaskValues, Survey, read_values
from solo.data.sources.base import Source
from solo.data.sources.targets import Masks
from solo.evaluation.disk_arrays import DiskArrays


class MaskSet:
    """The masks of one source. They have classes once `find_classes` has seen them."""

    def __init__(self, source: Source, key: str) -> None:
        self.surveys: list[Survey] = []
        self.shapes: list[tuple[int, ...]] = []
        self.tables: list[np.ndarray] = []  # the class of each of a survey's codes
        self._positions = DiskArrays()  # of each pixel in its survey's codes
        self.stated = cast(Masks, source.targets).stated_values
        for found, positions in surveyed(source, key):
            self.surveys.append(found)
            self.shapes.append(positions.shape)
            self._positions.append(positions)

    def classes(self, index: int) -> np.ndarray:
        """Each pixel's class. An ignored pixel has the number of classes."""
        return np.asarray(self.tables[index][self._positions.read(index)])


def find_classes(train: MaskSet, val: MaskSet, ignored: Sequence[int]) -> MaskValues:
    """Decide what the values of both sets mean. `ignored` has those of `--ignore-label`."""
    values = read_values([*train.surveys, *val.surveys], train.stated or val.stated, ignored)
    tables = [np.where(table == IGNORED, len(values.names), table) for table in values.tables]
    train.tables = tables[: len(train.surveys)]
    val.tables = tables[len(train.surveys) :]
    return values
