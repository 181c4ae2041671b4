"""Finding photographs of one and the same part, such as its exposures.

All good parts look alike, so mere likeness says nothing. Two images show one part if they are
clearly closer to each other than to the next images, in details that differ between parts.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from solo.data import prefetch
from solo.data.decode.decoder import Decoder, UnreadableImage
from solo.data.sources.base import Source
from solo.progress import activity, blocks

_SIDE = 16  # of a miniature
_BITS = 2 * _SIDE * (_SIDE - 1)
_MOST_OF_A_PART = 15  # other images
_GAP = 0.15  # of the correlation, between those and the next image
_COMMON = 0.25  # if this share of the images has a near-duplicate, the others likely have one too
_SHARED_VARIANCE = 12  # directions with more are shrunk, as what many images have in common
_WHITENED_BY = 10_000  # images, at most
_PAIRS_AT_A_TIME = 1 << 24


class Glance(NamedTuple):
    """What one reading of each image gives."""

    shapes: np.ndarray  # (N, 2) heights and widths, which are 0 if it cannot be read
    slopes: np.ndarray  # (N, bits) int8: the sign of each step between a miniature's cells

    def take(self, rows: np.ndarray) -> "Glance":
        return Glance(self.shapes[rows], self.slopes[rows])


def glance_at(source: Source, key: str) -> Glance:
    """The signs do not change with the exposure."""
    found = Glance(np.zeros((len(source), 2), np.int64), np.zeros((len(source), _BITS), np.int8))
    with activity(f"Looking for near-duplicates in {key}") as work:
        for index in prefetch.each(source, np.arange(len(source))):
            work.detail = f"{index:,} of {len(source):,}"
            try:
                picture = source.open(index, Decoder())
                pixels, reduction = picture.decode(min(picture.height, picture.width) / 8 / _SIDE)
            except UnreadableImage:
                continue
            found.shapes[index] = picture[:2] if reduction > 1 else pixels.shape[:2]
            grey = torch.from_numpy(pixels.mean(2, dtype=np.float32))
            small = F.adaptive_avg_pool2d(grey[None], _SIDE)[0]
            found.slopes[index] = (
                torch.cat([small.diff(dim=d).flatten() for d in (0, 1)]).sign().numpy()
            )
    return found


def near_duplicates(slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (P, 2) pairs that clearly show one part, and then those together with all that may."""
    count = len(slopes)
    most = min(_MOST_OF_A_PART, count // 4)
    if not most:
        return np.zeros((0, 2), np.int64), np.zeros((0, 2), np.int64)
    likeness, others = _nearest(_whitened(slopes), most + 1)
    has_gap = likeness[:, :-1] - likeness[:, 1:] >= _GAP
    is_before_a_gap = np.logical_or.accumulate(has_gap[:, ::-1], axis=1)[:, ::-1]
    rows, ranks = np.nonzero(is_before_a_gap)
    clear = _mutual(rows, others[rows, ranks], count)
    if len(np.unique(clear)) < _COMMON * count:
        return clear, clear
    return clear, np.concatenate([clear, _mutual(np.arange(count), others[:, 0], count)])


def _whitened(slopes: np.ndarray) -> Tensor:
    sample = torch.from_numpy(slopes[:: len(slopes) // _WHITENED_BY + 1]).double()
    variances, axes = torch.linalg.eigh(torch.cov(sample.T))
    centre, projection = sample.mean(0), axes / (variances + _SHARED_VARIANCE).sqrt()
    vectors = torch.empty(slopes.shape)
    for part, rows in zip(vectors.split(4096), torch.from_numpy(slopes).split(4096), strict=True):
        part[:] = F.normalize((rows - centre) @ projection)
    return vectors


def _nearest(vectors: Tensor, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's highest correlations with other rows, and those rows."""
    likeness = np.empty((len(vectors), count), np.float32)
    others = np.empty((len(vectors), count), np.int64)
    at_a_time = max(_PAIRS_AT_A_TIME // len(vectors), 1)
    for rows in blocks("Comparing miniatures", len(vectors), at_a_time):
        correlations = vectors[rows] @ vectors.T
        correlations.diagonal(rows.start).fill_(-1)
        likeness[rows], others[rows] = (each.numpy() for each in correlations.topk(count))
    return likeness, others


def _mutual(first: np.ndarray, second: np.ndarray, count: int) -> np.ndarray:
    is_returned = np.isin(first * count + second, second * count + first)
    return np.stack([first, second], axis=1)[is_returned]


def joined(units: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """`units` numbers the rows that stay together. The result also keeps each of `pairs` so."""
    labels = np.unique(units, return_inverse=True)[1]
    while len(pairs) and (labels[pairs[:, 0]] != labels[pairs[:, 1]]).any():
        lowest = np.arange(len(labels))
        np.minimum.at(lowest, labels[pairs], labels[pairs].min(1, keepdims=True))
        labels = lowest[lowest[labels]]
    return labels
