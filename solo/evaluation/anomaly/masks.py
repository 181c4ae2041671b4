"""Masks of defects, and the pixels' AUROC in bounded memory."""

from collections.abc import Iterable

import numpy as np

from solo.data import prefetch
from solo.data.class_masks import ClassMasks, with_classes, wrong_size
from solo.data.decode.masks import Mask
from solo.data.sources.base import Source, Subset
from solo.data.sources.targets import Masks
from solo.eval.intervals import Jackknife
from solo.evaluation.metrics import ratio
from solo.progress import activity

GOOD, DEFECT, IGNORED = 0, 1, 2  # a pixel
_GOOD_CLASSES = {"background", "good", "ok", "normal"}
_JPEG_NOISE = 32  # the most by which compression lifts black
_FEW_VALUES = 4  # besides 0. A mask with so few has no soft edges,
_MANY_VALUES = 32  # and one with more has.
_BINS = 1 << 13
_PIXELS_AT_A_TIME = 1 << 20


class DefectMasks:
    """Any value but 0 marks a defect, and a soft edge is cut halfway.

    With `--mask-values`, every class is a defect but that of 0, or one named as in _GOOD_CLASSES.
    """

    def __init__(self, source: Source, key: str) -> None:
        assert isinstance(source.targets, Masks)
        self._source = source
        self._key = key
        self.files = source.targets
        self._stated: ClassMasks | None = None
        if self.files.stated_values and self.files.known.any():
            masked = Subset(source, np.flatnonzero(self.files.known))
            values = with_classes({key: masked})
            assert isinstance(masked.targets, ClassMasks)
            self._stated = masked.targets
            self._places = np.cumsum(self.files.known) - 1
            are_good = np.isin([name.lower() for name in values.names], list(_GOOD_CLASSES))
            if not are_good.any():
                are_good = np.array(values.codes) & 0xFFFFFF == 0
            self._table = np.append(np.where(are_good, GOOD, DEFECT), IGNORED).astype(np.uint8)

    @property
    def has_ignored(self) -> bool:
        """Whether any pixel may be IGNORED."""
        return self._stated is not None

    def read(self, index: int) -> np.ndarray:
        """GOOD, DEFECT or IGNORED for each pixel."""
        if self._stated:
            return np.asarray(self._table[self._stated.classes(self._places[index])])
        return _marked(self.files.open(index)).astype(np.uint8)

    def show_defects(self, shapes: np.ndarray | None = None) -> np.ndarray:
        """For each image, whether it has a mask with a defect. Masks must have its `shapes`."""
        found = np.zeros(len(self._source), bool)
        with activity(f"Reading the masks of {self._key}"):
            for index in prefetch.each(self._source, np.flatnonzero(self.files.known)):
                mask = self.read(index)
                if shapes is not None and mask.shape != tuple(shapes[index]):
                    raise wrong_size(self._source, index, mask.shape, tuple(shapes[index]))
                found[index] = (mask == DEFECT).any()
        return found


def _marked(mask: Mask) -> np.ndarray:
    values = mask.values
    if mask.palette is not None and mask.palette[0].any():  # black may then have another index
        colours = mask.palette.max(1)[values]
        values = values if colours.all() else colours
    if values.ndim == 3:
        values = values.max(2)
    half = values.max() / 2
    if mask.is_jpeg:
        return np.asarray(values > max(half, _JPEG_NOISE))
    return np.asarray(values > (half if _has_soft_edges(values) else 0))


def _has_soft_edges(values: np.ndarray) -> bool:
    """Dark values may also be kinds of defect. Those fill areas, where an edge's keep changing."""
    highest = values.max()
    count = len(np.unique(values[values > 0])) if highest > 127 else 0
    if count <= _FEW_VALUES or count > _MANY_VALUES:
        return count > _MANY_VALUES
    inner = values[:-1, :-1]
    is_dark = (inner > 0) & (inner <= highest / 2)
    is_flat = (inner == values[1:, :-1]) & (inner == values[:-1, 1:])
    return bool(2 * np.count_nonzero(is_dark & is_flat) <= np.count_nonzero(is_dark))


def pixel_auroc(
    jackknife: Jackknife, images: Iterable[tuple[int, np.ndarray, np.ndarray]], sample: np.ndarray
) -> np.ndarray:
    """Jackknife replicates of the AUROC over all pixels, from histograms of their scores.

    Args:
        images: each one's position, its pixels' scores and their GOOD, DEFECT or IGNORED.
        sample: scores of 0 or more, among which are the lowest and the highest.
    """
    offset = max(float(np.median(sample)), 1e-9)  # the bins are even in log(score + offset)
    low, high = np.log([sample.min() + offset, sample.max() + offset]).tolist()
    per_unit = _BINS / max(high - low, 1e-9)
    counts = np.zeros((1 + jackknife.count, 2 * _BINS), np.int64)
    for index, scores, truth in images:
        for start in range(0, scores.size, _PIXELS_AT_A_TIME):
            part = slice(start, start + _PIXELS_AT_A_TIME)
            bins = (np.log(scores.ravel()[part] + offset) - low) * per_unit
            bins = bins.clip(0, _BINS - 1).astype(np.int64)
            bins += truth.ravel()[part].astype(np.int64) * _BINS
            found = np.bincount(bins, minlength=2 * _BINS)[: 2 * _BINS]
            counts[1 + jackknife.blocks[index]] += found
    good, defective = np.split((counts.sum(0) - counts).astype(float), 2, axis=1)
    right_pairs = (defective * (good.cumsum(1) - good / 2)).sum(1)
    return ratio(right_pairs, good.sum(1) * defective.sum(1))
