"""From a backbone and good images to a detector of anomalies, and its two baselines."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from solo.backbones.build import at_size
from solo.backbones.layers import LAST
from solo.backbones.levels import find_levels, level_at
from solo.data.sources.base import Source
from solo.errors import DataError
from solo.evaluation import baselines
from solo.evaluation.anomaly import bank, threshold
from solo.evaluation.anomaly.images import AnomalyImages
from solo.inference import anomaly, patch_features
from solo.inference.anomaly import AnomalySpec, PatchFeatures, PatchScores
from solo.inference.features import Extractor
from solo.nn.pyramid import Level
from solo.nn.tokens import Grid

_STRIDE = 16  # of the patches, in pixels of the input
_LEAST_PATCHES = 12  # on a side. A small input gets a smaller stride for that.
_ONE_SHAPE = 1.2  # the most by which the aspects of images of one shape differ
_LONGEST = 4  # an input's long side, over its short one
_PIXEL_PATCH = 4  # values on a side of a patch of raw pixels


@dataclass
class Detector:
    extractor: Extractor  # of the backbone
    network: PatchScores
    grid: Grid
    spec: AnomalySpec
    patch_scores: Tensor  # (N, patches) of the validation images

    @property
    def scores(self) -> np.ndarray:
        return anomaly.image_scores(self.patch_scores).double().numpy()


class _PixelPatches(nn.Module):
    """As `PatchFeatures`, with a patch's own pixels for its features."""

    def __init__(self, grid: Grid) -> None:
        super().__init__()
        self.grid = grid
        self.levels: list[Level] = []

    def forward(self, images: Tensor) -> Tensor:
        rows, columns = (_PIXEL_PATCH * side for side in self.grid)
        small = F.adaptive_avg_pool2d(images.float(), (rows, columns))
        return F.pixel_unshuffle(small, _PIXEL_PATCH).flatten(2).mT / _PIXEL_PATCH


Features = PatchFeatures | _PixelPatches


def follow_shape(extractor: Extractor, shapes: np.ndarray) -> None:
    """Give a square input the aspect of the (N, 2) images' `shapes`, if they have one."""
    low, usual, high = np.quantile(shapes[:, 1] / shapes[:, 0], [0.1, 0.5, 0.9])
    if high < _ONE_SHAPE * low and not 1 / _ONE_SHAPE < usual < _ONE_SHAPE:
        aspect = float(np.clip(usual, 1 / _LONGEST, _LONGEST))
        extractor.spec = at_size(extractor.spec, patch_features.input_shape(extractor, aspect))


def features_of(extractor: Extractor, layer: int | None) -> PatchFeatures:
    """By default, a CNN's two middle stages, or the block at three quarters of a ViT's depth.

    The last blocks say what an image shows, and no longer how its surface looks.
    """
    net, channels, shape = extractor.net, len(extractor.spec.mean), extractor.spec.input_shape
    if layer is not None:
        number = LAST if extractor.layer is None else extractor.layer
        return PatchFeatures(net, [level_at(net, channels, shape, number)])
    stride = min(2 ** int(math.log2(max(min(shape) / _LEAST_PATCHES, 4))), _STRIDE)
    levels = find_levels(net, channels, shape, [stride // 4, stride // 2, stride, 2 * stride])
    finer, coarser = levels[1:3]
    return PatchFeatures(net, [coarser] if finer.grid == coarser.grid else [finer, coarser])


def baselines_like(
    extractor: Extractor, features: PatchFeatures
) -> dict[str, tuple[Extractor, Features]]:
    untrained = baselines.untrained_like(extractor)
    return {
        baselines.UNTRAINED: (untrained, PatchFeatures(untrained.net, features.levels)),
        baselines.PIXELS: (baselines.pixels_like(extractor, True), _PixelPatches(features.grid)),
    }


def fit_detector(
    extractor: Extractor, features: Features, images: AnomalyImages, most_patches: int
) -> Detector:
    """Fill the bank, set the threshold, and score the patches of any validation images."""
    count = math.prod(features.grid)
    flat = _running(extractor, nn.Sequential(features, nn.Flatten()))
    batches = flat.batches(images.bank.source, "--train")
    rows = (batch.pooled.unflatten(1, (count, -1)).flatten(0, 1) for batch in batches)
    size = bank.size_for(count * len(images.bank.source), most_patches)
    patches = bank.build_bank(rows, size, extractor.device)
    network = PatchScores(features, patches, bank.spacing_of(patches))
    scorer = _running(extractor, network)
    held_out = _patch_scores(scorer, images.held_out.source, "--train")
    scores = anomaly.image_scores(held_out).double().numpy()
    spec = AnomalySpec(
        layers=[level.layer for level in features.levels],
        threshold=threshold.threshold_for(scores, images.held_out.parts, images.false_alarms),
        usual_score=float(held_out.median()),
        false_alarms=images.false_alarms,
    )
    detector = Detector(extractor, network, features.grid, spec, torch.zeros(0, count))
    if images.val is None:
        return detector
    return replace(detector, patch_scores=_patch_scores(scorer, images.val.source, "--val"))


def _running(extractor: Extractor, network: nn.Module) -> Extractor:
    other = anomaly.running(extractor, network)
    other.is_quiet = True  # the model's own has looked at the images
    return other


def _patch_scores(scorer: Extractor, source: Source, key: str) -> Tensor:
    found, scores = scorer.table(source, key)
    if len(found) < len(source):
        lost = source.name(int(np.setdiff1d(np.arange(len(source)), found)[0]))
        raise DataError(f"{scorer.name} cannot read {lost}. `solo check` says why.")
    return scores
