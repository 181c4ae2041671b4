"""Telling copies of one picture from pictures that are merely alike.

A model proposes the pairs. How close its features of two copies lie differs from model to model,
so the pixels decide: the edges of two copies correlate once one is cropped to match the other.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from solo.data.decode.decoder import Decoder, UnreadableImage
from solo.data.sources.base import Source
from solo.progress import activity

THRESHOLD = 0.85
_SIDE = 32  # of the grey miniature that stands for an image
_CELLS = 16  # on a side, at which two are compared
_TRIM = 0.035  # of a side; up to four of these are cut from each end, and six from both
_SEARCHES = ((5, 2.0), (2, 0.2), (1, 0.0))  # (stride of the cuts, what finer ones can add)
_PAIRS_AT_A_TIME = 16


@dataclass
class Miniatures:
    pixels: Tensor  # (N, side, side) uint8, stretched to the full range
    areas: np.ndarray  # (N,) the images' pixels, or 0 for one that cannot be read


def miniatures(source: Source, indexes: np.ndarray, decoder: Decoder) -> Miniatures:
    found = Miniatures(
        torch.zeros(len(indexes), _SIDE, _SIDE, dtype=torch.uint8), np.zeros(len(indexes), np.int64)
    )
    with activity("Reading the images that may be copies") as work:
        for row, index in enumerate(indexes.tolist()):
            work.detail = f"{row:,} of {len(indexes):,}"
            try:
                picture = source.open(index, decoder)
                pixels, reduction = picture.decode(min(picture.height, picture.width) / _SIDE / 2)
            except UnreadableImage:
                continue
            grey = torch.from_numpy(pixels.mean(2, dtype=np.float32))[None, None]
            small = F.interpolate(grey, _SIDE, mode="bilinear", antialias=True)[0, 0]
            span = small.max() - small.min()
            if span > 1e-4 * small.abs().max():
                found.pixels[row] = (255 * (small - small.min()) / span).round()
            found.areas[row] = grey.numel() * reduction**2
    return found


@functools.cache
def _windows(stride: int) -> Tensor:
    """(windows, cells, side): each resamples a part of one axis. The first is the whole axis."""
    cuts = range(0, 5, stride)
    trims = torch.tensor([(a, b) for a in cuts for b in cuts if a + b <= 6]) * _TRIM * _SIDE
    cell = (_SIDE - trims.sum(1))[:, None, None] / _CELLS
    centres = trims[:, :1, None] + cell * (torch.arange(_CELLS)[:, None] + 0.5)
    weights = (1 - (torch.arange(_SIDE) + 0.5 - centres).abs() / cell).clamp(min=0)
    return weights / weights.sum(2, keepdim=True)


def _edges(pixels: Tensor, windows: Tensor) -> Tensor:
    """(B, side, side) -> (B, windows², D) unit vectors. Strong edges count by their root, so that
    a shared horizon does not make two landscapes alike."""
    slopes = windows.diff(dim=1)
    levels = (windows[:, 1:] + windows[:, :-1]) / 2
    parts = [
        torch.einsum("yis,bst,xjt->byxij", down, pixels.float(), across).flatten(3).flatten(1, 2)
        for down, across in ((slopes, levels), (levels, slopes))
    ]
    edges = torch.cat([part - part.mean(2, keepdim=True) for part in parts], dim=2)
    return F.normalize(edges * (edges.abs() + 2).rsqrt(), dim=2)


def are_copies(pixels: Tensor, pairs: Tensor, threshold: float) -> Tensor:
    """For (P, 2) rows of `pixels`. Finer crops are tried only where they may change the answer."""
    best = torch.zeros(len(pairs))
    undecided = torch.ones(len(pairs), dtype=torch.bool)
    for stride, most_to_gain in _SEARCHES:
        best[undecided] = correlations(pixels, pairs[undecided], stride)
        undecided &= (best < threshold) & (best + most_to_gain > threshold)
    return best >= threshold - 1e-5


def correlations(pixels: Tensor, pairs: Tensor, stride: int = 1) -> Tensor:
    """For (P, 2) rows of `pixels`, the best correlation of one with any crop of the other."""
    windows = _windows(stride)
    found = [torch.empty(0)]
    with activity("Comparing the images that may be copies") as work:
        for number, part in enumerate(pairs.split(_PAIRS_AT_A_TIME) if len(pairs) else ()):
            work.detail = f"{number * _PAIRS_AT_A_TIME:,} of {len(pairs):,} pairs"
            first = _edges(pixels[part[:, 0]], windows)
            second = _edges(pixels[part[:, 1]], windows)
            both = torch.cat([first @ second[:, :1].mT, second @ first[:, :1].mT], dim=1)
            found.append(both.amax((1, 2)))
    return torch.cat(found)


def grouped(count: int, pairs: np.ndarray) -> np.ndarray:
    """For each of `count` images, the first image that (P, 2) `pairs` link it with."""
    firsts = np.arange(count)
    while True:
        before = firsts.copy()
        lowest = firsts[pairs].min(1, initial=count)
        np.minimum.at(firsts, before[pairs], lowest[:, None])
        firsts = firsts[firsts]
        if np.array_equal(firsts, before):
            return firsts
