"""Running any MODEL over a collection of images."""

import contextlib
import copy
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from solo import machine
from solo.backbones.build import at_size, feature_width
from solo.backbones.families import adapter_for
from solo.backbones.spec import BackboneSpec
from solo.backbones.store import Model, load_backbone
from solo.batch import NO_LABEL
from solo.config.blocks.views import Shape, as_size
from solo.config.fields import MAX_SIDE
from solo.data import skipping
from solo.data.augment.views import Centred, Tiled, Whole
from solo.data.decode.decoder import Decoder
from solo.data.loader import Pipeline, default_workers
from solo.data.order import eval_jobs
from solo.data.sources.base import Source, Subset
from solo.data.statistics import is_off_scale, measure_images, share_mostly_cut
from solo.data.tiles import mean_of_each_image
from solo.errors import ConfigError, DataError, log

FITS = ("center", "whole", "tiles")
_LOOKED_AT = 64  # images of each source
_FEW_LONG_IMAGES = 0.1  # of all
_USUAL_TILES = 8  # of one image
_PRECISIONS = {
    **dict.fromkeys(("32-true", "32"), torch.float32),
    **dict.fromkeys(("bf16-mixed", "bf16"), torch.bfloat16),
    **dict.fromkeys(("16-mixed", "16"), torch.float16),
}


class Features(NamedTuple):
    """Of the readable images of one batch, on the CPU."""

    indexes: np.ndarray
    pooled: Tensor  # (B, D)
    patches: Tensor | None  # (B, L, D)


class Extractor:
    """A backbone, fed as it was in validation: its own size, crop and normalisation."""

    def __init__(
        self,
        model: Model | nn.Module,
        *,
        device: str = "auto",
        batch_size: int = 128,
        workers: int | None = None,
        size: int | Sequence[int] | None = None,
        precision: str = "32-true",
        fit: str | None = None,
        tile_size: int | None = None,
        value_range: Sequence[float] | None = None,
        nodata: float | None = None,
        **hints: Any,
    ) -> None:
        """`model` may be what `load_backbone` returned. `hints` are that function's arguments."""
        for name, value, lowest in (
            ("batch-size", batch_size, 1),
            ("workers", workers, 0),
            ("tile-size", tile_size, 1),
        ):
            if value is not None and value < lowest:
                raise ConfigError(f"--{name} must be at least {lowest}, not {value}.")
        self.device = _device(device)
        self.batch_size = batch_size
        self.dtype = _compute_dtype(precision, self.device)
        self.name = "the network" if isinstance(model, nn.Module) else os.fspath(model)
        if not isinstance(model, nn.Module):
            net = load_backbone(model, **hints)
        elif given := [name for name, value in hints.items() if value is not None]:
            raise ConfigError(f"{given[0]} is no option for a network that is loaded already.")
        else:
            net = copy.deepcopy(model)
        self.spec: BackboneSpec = vars(net)["spec"]
        if size is not None:
            self.spec = at_size(self.spec, _shape(size))
            feature_width(net.cpu(), self.spec, [self.spec.size], "--size")
        if value_range is not None:
            self.spec = replace(self.spec, value_range=_value_range(value_range))
        if nodata is not None:
            self.spec = replace(self.spec, nodata=float(nodata))
        self.net = net.to(self.device).eval()
        self.fit = fit or "center"
        self.tile_size = tile_size
        self.view_set = _view_set(self.spec, self.fit, tile_size)
        self._warns_of_cropping = fit is None
        self._looked_at: list[Source] = []
        self.is_quiet = False  # about the images, if another extractor has seen them
        self.pipeline = Pipeline(
            self.spec.mean,
            self.spec.std,
            self._decoder(),
            workers=default_workers(self.device) if workers is None else workers,
            device=self.device,
        )

    def seeing(self, view_set: Whole) -> "Extractor":
        """The same model and decoder, with another view of each image."""
        other = copy.copy(self)
        other.view_set = view_set
        other.fit = "whole"
        return other

    def running(self, net: nn.Module) -> "Extractor":
        """The same input, for another network such as a classifier."""
        other = copy.copy(self)
        other.net = net.to(self.device).eval()
        return other

    def _decoder(self) -> Decoder:
        spec = self.spec
        return Decoder(len(spec.mean), value_range=spec.value_range, nodata=spec.nodata)

    def look_at(self, source: Source, title: str, warn_of_cropping: bool = True) -> None:
        """Find the value range of deep images, and warn of what the model will not see.

        The first range that is found holds for all later sources.
        """
        if self.is_quiet or source in self._looked_at:
            return
        self._looked_at.append(source)
        sample = source if source.shuffles else Subset(source, np.arange(len(source))[:_LOOKED_AT])
        spec = self.spec
        detecting = spec.eight_bit and spec.nodata is None
        decoder = replace(self._decoder(), nodata="detect") if detecting else self._decoder()
        try:
            facts = measure_images(sample, decoder, _LOOKED_AT)
        except DataError:  # running the model will say what is wrong
            return
        if facts.deep and spec.eight_bit and not spec.value_range:
            self.spec = replace(spec, value_range=facts.value_range, nodata=decoder.nodata)
            self.spec = replace(self.spec, eight_bit=False)
            self.pipeline.decoder = self._decoder()
            if facts.value_range:
                low, high = facts.value_range
                log.warning(
                    f"{title} has images with over 8 bits, so values from {low:g} to {high:g} are "
                    f"read as black to white. --value-range LOW HIGH sets another range."
                )
        elif not spec.value_range and is_off_scale(facts, spec.mean, spec.std):
            log.warning(
                f"The images in {title} have the mean {facts.mean} and the standard deviation "
                f"{facts.std}, but {self.name} expects about {spec.mean} and {spec.std}. Set "
                "--value-range LOW HIGH to the values that are black and white."
            )
        cut = share_mostly_cut(facts, spec.input_shape[1] / spec.input_shape[0])
        if warn_of_cropping and self._warns_of_cropping and cut > _FEW_LONG_IMAGES:
            self._warns_of_cropping = False
            log.warning(
                f"{cut:.0%} of the images in {title} are so long that only their centre, which is "
                "half or less of each, is seen. --fit whole or --fit tiles shows the model all."
            )

    def images(self, source: Source, indexes: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
        """(indexes, normalised images) in order, without those that cannot be read.

        With tiles, an image's index comes once for each.
        """
        marked = copy.copy(source)
        marked.labels = np.zeros(len(source), np.int32)  # an unreadable image loses its label
        size = math.ceil(self.batch_size / (_USUAL_TILES if self.fit == "tiles" else 1))
        jobs = eval_jobs(indexes, size, 0, 1)
        with contextlib.closing(self.pipeline.streamed(marked, self.view_set, jobs)) as batches:
            for batch in batches:
                readable = batch.targets != NO_LABEL
                if readable.any():
                    yield batch.indexes[readable].cpu().numpy(), batch.views[0][readable]

    @torch.no_grad()
    def batches(
        self, source: Source, title: str, indexes: np.ndarray | None = None, patches: bool = False
    ) -> Iterator[Features]:
        """It warns of unreadable images at the end, and raises if there was no other."""
        indexes = np.arange(len(source)) if indexes is None else indexes
        if patches and self.fit == "tiles":
            raise ConfigError("Patch features need --fit center or --fit whole, and not tiles.")
        self.look_at(source, title)
        skipped = self.pipeline.skipped
        skipped.clear()
        seen = 0
        with tqdm(desc=title, total=len(indexes), unit="image", disable=None, leave=False) as bar:
            for found, images in self.images(source, indexes):
                features = self._run(found, images, patches)
                self._check_finite(features, source)
                yield features
                seen += len(features.indexes)
                bar.update(seen + len(skipped) - bar.n)
        if not seen:
            raise skipping.too_many(skipped, f"{title}: no image can be read.")
        if skipped and not self.is_quiet:
            name, why = next(iter(skipped.items()))
            log.warning(
                "Left out %d images that cannot be read, such as %s: %s. `solo check` lists them.",
                *(len(indexes) - seen, name, why),
            )

    def _run(self, indexes: np.ndarray, images: Tensor, patches: bool) -> Features:
        adapter = adapter_for(self.net)
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            if self.fit == "tiles":
                parts = [adapter.features(part).float() for part in images.split(self.batch_size)]
                return Features(*mean_of_each_image(indexes, torch.cat(parts).cpu()), None)
            if not patches:
                return Features(indexes, adapter.features(images).float().cpu(), None)
            tokens = adapter.tokens(images)
            return Features(indexes, tokens.pooled.float().cpu(), tokens.patches.float().cpu())

    def _check_finite(self, features: Features, source: Source) -> None:
        finite = features.pooled.isfinite().all(1)
        if features.patches is not None:
            finite &= features.patches.isfinite().flatten(1).all(1)
        if finite.all():
            return
        weights = self.net.state_dict().items()
        if broken := [name for name, tensor in weights if not tensor.isfinite().all()]:
            cause = f"Its weight {broken[0]} is not finite either. Use an earlier checkpoint."
        elif self.dtype == torch.float16:
            cause = "float16 may have overflowed. Try --precision bf16-mixed or 32-true."
        else:
            cause = "Its weights are finite, so check them and that image for extreme values."
        image = source.name(int(features.indexes[~finite.numpy()][0]))
        raise DataError(
            f"The features of {self.name} are not finite (NaN or infinity) for {image}. {cause}"
        )

    def table(self, source: Source, title: str, indexes: np.ndarray) -> tuple[np.ndarray, Tensor]:
        """(indexes, their (N, D) features), filled in place so that no second copy is made."""
        kept = []
        table = None
        rows = 0
        for found, pooled, _ in self.batches(source, title, indexes):
            table = pooled.new_empty((len(indexes), pooled.shape[1])) if table is None else table
            table[rows : rows + len(found)] = pooled
            kept.append(found)
            rows += len(found)
        assert table is not None
        return np.concatenate(kept), table[:rows]


def _shape(size: int | Sequence[int]) -> int | Shape:
    sides = [size] if isinstance(size, int) else list(size)
    if len(sides) > 2 or not all(isinstance(n, int) and 1 <= n <= MAX_SIDE for n in sides or [0]):
        raise ConfigError(
            f"--size must be at least 1 and at most {MAX_SIDE:,}: a side, or HEIGHTxWIDTH, not "
            f"{size}."
        )
    return as_size((sides[0], sides[-1]))


def _value_range(given: Sequence[float]) -> list[float]:
    if len(given) != 2 or not -math.inf < given[0] < given[1] < math.inf:
        raise ConfigError(f"--value-range must be LOW HIGH, with LOW below HIGH, not {given}.")
    return [float(value) for value in given]


def _view_set(spec: BackboneSpec, fit: str, tile_size: int | None) -> Centred | Tiled:
    if fit not in FITS:
        raise ConfigError(f"--fit must be one of {', '.join(FITS)}, not {fit}.")
    if tile_size and fit != "tiles":
        raise ConfigError("--tile-size needs --fit tiles.")
    if fit == "tiles":
        return Tiled(spec.input_shape, tile_size)
    return Whole(spec.size) if fit == "whole" else Centred(spec.size, spec.crop_pct)


def _compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        return torch.bfloat16 if machine.has_bf16(device.type) else torch.float32
    if str(precision) not in _PRECISIONS:
        raise ConfigError(
            f"--precision must be 32-true, bf16-mixed, 16-mixed or auto, not {precision}."
        )
    dtype = _PRECISIONS[str(precision)]
    if dtype == torch.bfloat16 and not machine.has_bf16(device.type):
        log.warning("This device has no bf16 instructions, so --precision %s is slow.", precision)
    return dtype


def _device(name: str) -> torch.device:
    gpus = torch.cuda.device_count()
    name = {"auto": "cuda" if gpus else "cpu", "gpu": "cuda"}.get(name, name)
    choices = ["cpu", *["cuda"][:gpus], *(f"cuda:{number}" for number in range(gpus))]
    if name not in choices:
        raise ConfigError(f"--device must be one of {', '.join(choices)} here, not {name}.")
    return torch.device(name)
