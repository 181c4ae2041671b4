"""A PREDICTOR of anomalies: a backbone, a bank of good images' patches, and a threshold.

It is stored as a MODEL's folder with two more files, so every other command takes its backbone.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from solo import checkpoints, storage
from solo.backbones.families import adapter_for
from solo.backbones.layers import earlier_block, reading
from solo.backbones.levels import level_at, patches_of
from solo.backbones.spec import BackboneSpec, Stored
from solo.backbones.store import Model, save_backbone
from solo.config.convert import convert
from solo.errors import ConfigError, DataError
from solo.inference.features import Extractor
from solo.nn.pyramid import Level
from solo.nn.tokens import Grid
from solo.serialization import read_json, write_json

FORMAT_VERSION = 1
DESCRIPTION = "anomaly.json"
BANK = "bank.safetensors"
LABELS = ["good", "defective"]

_NEIGHBOURS = 20  # of a patch. The nearer one is, the more it counts.
_TOP_SHARE = 0.01  # of an image's patches, whose mean is its score
_DISTANCES_AT_A_TIME = 1 << 21  # for each image
_MOST_IMAGES = 16  # in a batch


@dataclass(frozen=True)
class AnomalySpec:
    """What a stored predictor holds beside its tensors."""

    layers: list[int]  # the blocks whose patches are compared
    threshold: float  # an image with a higher score is defective
    usual_score: float  # the median of the held-out good images' patches
    false_alarms: float  # the most that the threshold is expected to give, as a share

    @property
    def heat_range(self) -> tuple[float, float]:
        """The scores at the two ends of a heat map's scale. The threshold lies in the middle."""
        half = max(self.threshold - self.usual_score, 0.01 * self.threshold, 1e-6)
        return self.threshold - half, self.threshold + half


class PatchFeatures(nn.Module):
    """(B, C, H, W) images -> (B, patches, D), on the grid of the last of `levels`.

    Each level's features have length 1, so that a patch's contrast counts less than its kind.
    """

    def __init__(self, net: nn.Module, levels: Sequence[Level]) -> None:
        super().__init__()
        self.net = net
        self.levels = list(levels)
        self.grid: Grid = levels[-1].grid
        self.width = sum(level.width for level in levels)

    def forward(self, images: Tensor) -> Tensor:
        parts = []
        for level, patches in zip(self.levels, self._read(images), strict=True):
            maps = patches.float().mT.unflatten(2, level.grid)
            if level.grid != self.grid:
                maps = F.adaptive_avg_pool2d(maps, self.grid)
            parts.append(F.normalize(maps.flatten(2).mT, dim=2))
        return torch.cat(parts, 2)

    def _read(self, images: Tensor) -> list[Tensor]:
        adapter = adapter_for(self.net)
        layers = [level.layer for level in self.levels]
        if any(earlier_block(adapter, layer) is None for layer in layers):
            return patches_of(adapter, images, layers)
        with reading(adapter, layers, images, stop=True) as found:
            adapter.features(images)
        return [found[layer].patches for layer in layers]


class PatchScores(nn.Module):
    """(B, C, H, W) images -> (B, patches): how far each patch is from the good ones.

    That is its distance from the nearest, times its isolation: the mean distance from its
    neighbours in units of their own spacing, much as in the local outlier factor.

    Args:
        features: as `PatchFeatures`.
        patches: the (N, D) bank.
        spacing: (N,) how far each of those is from its own neighbours. Good patches vary more at
            an edge or a stain than on a plain surface.
    """

    patches: Tensor
    spacing: Tensor

    def __init__(self, features: nn.Module, patches: Tensor, spacing: Tensor) -> None:
        super().__init__()
        self.features = features
        self.register_buffer("patches", patches)
        self.register_buffer("spacing", spacing)

    def forward(self, images: Tensor) -> Tensor:
        features = self.features(images)
        rows = max(_DISTANCES_AT_A_TIME // len(self.patches), 1)
        with torch.autocast(images.device.type, enabled=False):
            return torch.cat([self._scores(part) for part in features.split(rows, 1)], 1)

    def _scores(self, features: Tensor) -> Tensor:
        distances, positions = nearest(features, self.patches, _NEIGHBOURS + 1)
        # The farthest has no weight, so a score does not jump where rounding swaps two neighbours.
        weights = distances[..., -1:] - distances + 1e-6
        isolation = (weights * distances / self.spacing[positions]).sum(-1) / weights.sum(-1)
        return distances[..., 0] * isolation


def nearest(queries: Tensor, bank: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The distances and positions of the rows of `bank` nearest to each of (..., D) `queries`."""
    closeness = F.linear(queries, bank, bank.square().sum(1) / -2)
    highest, positions = closeness.topk(min(count, len(bank)))
    return (queries.square().sum(-1, keepdim=True) - 2 * highest).clamp(min=0).sqrt(), positions


def image_scores(patch_scores: Tensor) -> Tensor:
    """(B, patches) -> (B,)"""
    return patch_scores.topk(math.ceil(_TOP_SHARE * patch_scores.shape[1])).values.mean(1)


def running(extractor: Extractor, network: nn.Module) -> Extractor:
    """A copy of `extractor` whose features are the (B, K) outputs of `network`."""
    other = extractor.replaced(network)
    other.layer = None
    other.batch_size = min(extractor.batch_size, _MOST_IMAGES)
    return other


def check_whole_image(fit: str | None, tile_size: int | None) -> None:
    if fit not in (None, "whole") or tile_size is not None:
        raise ConfigError(
            "A defect may be anywhere, so anomalies are sought in the whole image. Leave out --fit "
            "and --tile-size. For small defects, raise --size in `solo evaluate`."
        )


def finds_anomalies(model: Model) -> bool:
    return storage.is_file(storage.as_path(model) / DESCRIPTION)


def save_anomaly_predictor(
    folder: Path, backbone: Stored, network: PatchScores, spec: AnomalySpec
) -> None:
    save_backbone(folder, backbone)
    bank = {name: tensor.cpu().contiguous() for name, tensor in network.named_buffers("", False)}
    storage.write_bytes(folder / BANK, safetensors.torch.save(bank))
    write_json(folder / DESCRIPTION, {"format_version": FORMAT_VERSION, **asdict(spec)})


def read_anomaly_predictor(
    model: Model, net: nn.Module, backbone: BackboneSpec
) -> tuple[PatchScores, Grid, AnomalySpec]:
    """The network around `net`, which is the backbone of `model`, and the grid of its patches."""
    folder = storage.as_path(model)
    description = read_json(folder / DESCRIPTION, FORMAT_VERSION)
    del description["format_version"]
    channels, shape = len(backbone.mean), backbone.input_shape
    try:
        spec = convert(description, AnomalySpec)
        levels = [level_at(net, channels, shape, layer) for layer in spec.layers]
        features = PatchFeatures(net, levels)
    except (ConfigError, IndexError) as error:
        raise DataError(f"{folder / DESCRIPTION} does not describe a predictor: {error}") from error
    bank = checkpoints.read_tensors(folder / BANK)
    count = len(bank.get("spacing", ()))
    shapes = {name: tensor.shape for name, tensor in bank.items()}
    if not count or shapes != {"patches": (count, features.width), "spacing": (count,)}:
        raise DataError(f"{folder / BANK} is not the bank that {DESCRIPTION} describes.")
    return PatchScores(features, **bank).eval(), features.grid, spec
