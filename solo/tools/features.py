"""Running any MODEL over a collection of images."""

import contextlib
import copy
import os
from collections.abc import Iterator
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
from solo.data import skipping
from solo.data.augment.views import Centred
from solo.data.decode.decoder import Decoder
from solo.data.loader import Pipeline, default_workers
from solo.data.order import eval_jobs
from solo.data.sources.base import Source
from solo.errors import ConfigError, DataError, log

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
        size: int | None = None,
        precision: str = "32-true",
        **hints: Any,
    ) -> None:
        """`model` may be what `load_backbone` returned. `hints` are that function's arguments."""
        for name, value, lowest in (
            ("batch-size", batch_size, 1),
            ("workers", workers, 0),
            ("size", size, 1),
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
        if size:
            self.spec = at_size(self.spec, size)
            feature_width(net.cpu(), self.spec, {size}, "--size")
        self.net = net.to(self.device).eval()
        self.view_set = Centred(self.spec.input_size, self.spec.crop_pct)
        self.pipeline = Pipeline(
            self.spec.mean,
            self.spec.std,
            Decoder(len(self.spec.mean)),
            workers=default_workers(self.device) if workers is None else workers,
            device=self.device,
        )

    def images(self, source: Source, indexes: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
        """(indexes, normalised images) in order, without those that cannot be read."""
        marked = copy.copy(source)
        marked.labels = np.zeros(len(source), np.int32)  # an unreadable image loses its label
        jobs = eval_jobs(indexes, self.batch_size, 0, 1)
        with contextlib.closing(self.pipeline.streamed(marked, self.view_set, jobs)) as batches:
            for job, batch in zip(jobs, batches, strict=True):
                readable = batch.targets != NO_LABEL
                if readable.any():
                    yield job.indexes[readable.cpu().numpy()], batch.views[0][readable]

    @torch.no_grad()
    def batches(
        self, source: Source, title: str, indexes: np.ndarray | None = None, patches: bool = False
    ) -> Iterator[Features]:
        """It warns of unreadable images at the end, and raises if there was no other."""
        indexes = np.arange(len(source)) if indexes is None else indexes
        skipped, seen = self.pipeline.skipped, 0
        skipped.clear()
        with tqdm(desc=title, total=len(indexes), unit="image", disable=None, leave=False) as bar:
            for found, images in self.images(source, indexes):
                features = self._run(found, images, patches)
                self._check_finite(features, source)
                yield features
                seen += len(found)
                bar.update(seen + len(skipped) - bar.n)
        if not seen:
            raise skipping.too_many(skipped, f"{title}: no image can be read.")
        if skipped:
            name, why = next(iter(skipped.items()))
            log.warning(
                "Left out %d images that cannot be read, such as %s: %s. `solo check` lists them.",
                *(len(indexes) - seen, name, why),
            )

    def _run(self, indexes: np.ndarray, images: Tensor, patches: bool) -> Features:
        adapter = adapter_for(self.net)
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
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
        kept, table, rows = [], None, 0
        for found, pooled, _ in self.batches(source, title, indexes):
            table = pooled.new_empty((len(indexes), pooled.shape[1])) if table is None else table
            table[rows : rows + len(found)] = pooled
            kept.append(found)
            rows += len(found)
        assert table is not None
        return np.concatenate(kept), table[:rows]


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
