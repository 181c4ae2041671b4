"""Supervised training on top of a pretrained backbone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timm.data import Mixup
from torch import Tensor, nn

from solo import distributed, rng
from solo.backbones.build import freeze_unused
from solo.backbones.encoder import Encoder
from solo.backbones.families import adapter_for
from solo.backbones.families.base import probing
from solo.batch import NO_LABEL, Batch, Output
from solo.config.auto import Length
from solo.config.blocks.probe import Probe as Protocol
from solo.config.load import ConfigSource
from solo.config.registry import Needs
from solo.errors import ConfigError
from solo.eval.classes import ClassTally, ProbeGrid
from solo.eval.probe import tally
from solo.eval.protocols import new_norm, new_probe, probe_inputs
from solo.methods.base import BaseMethod
from solo.nn.precision import no_cast_cache, widened


class _ProbeEncoder(Encoder):
    """Gives what a protocol's classifier reads, in place of the backbone's own features."""

    protocol: Protocol

    def _outputs(
        self,
        images: Tensor,
        mask: Tensor | None,
        tokens: bool,
        mask_token: Tensor | None,
        padded: bool,
    ) -> Sequence[Tensor]:
        if tokens or mask is not None:
            return super()._outputs(images, mask, tokens, mask_token, padded)
        return [probe_inputs(self.adapter, images, self.protocol)]


class LinearModel(BaseMethod):
    """A linear classifier on a frozen backbone in eval mode, unless `finetune` is set.

    The `probe` block says what it reads. With `optimizer.lr_grid` there is one for each learning
    rate, and the best stands for all.

    `LinearModel(cfg)`, or as in solo-learn `LinearModel(backbone, cfg, loss_func, mixup_func)`.
    """

    method_name = "linear"
    defaults = {"augmentations": "crop_and_flip"}
    needs = Needs(labels=True)
    online_probe = False

    def __init__(
        self,
        backbone: nn.Module | ConfigSource = None,
        cfg: ConfigSource = None,
        loss_func: Callable[[Tensor, Tensor], Tensor] | None = None,
        mixup_func: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None,
    ) -> None:
        if isinstance(backbone, nn.Module):
            super().__init__(cfg, backbone)
        else:
            super().__init__(cfg if backbone is None else backbone)
        if mixup_func is None and (self.cfg.mixup or self.cfg.cutmix):
            mixup_func = Mixup(
                self.cfg.mixup,
                self.cfg.cutmix,
                label_smoothing=self.cfg.label_smoothing,
                num_classes=self.cfg.data.num_classes or 0,
            )
        self.loss_func = loss_func
        self.mixup_func = mixup_func

    def build(self, cfg: Any) -> None:
        if not self.cfg.data.num_classes:
            raise ConfigError("Linear evaluation needs classes: set data.num_classes.")
        if not self.cfg.finetune:
            self.add_frozen(self.backbone)
        elif not self.cfg.backbone.train_last_blocks:
            self.backbone.requires_grad_().train()
            freeze_unused(self.backbone, self.spec)
        if self.cfg.probe.attentive or self.cfg.probe.features != "pooled":
            image = torch.zeros(1, len(self.spec.mean), *self.spec.input_shape)
            with probing(self.backbone):
                inputs = probe_inputs(adapter_for(self.backbone), image, self.cfg.probe)
            self.features_dim = inputs.shape[-1]
        self.probe_norm = new_norm(self.features_dim, self.cfg.probe)

    def _probe(self, classes: int) -> nn.Module:
        count = len(self._rates()) or 1
        self.probes: list[nn.Module] = []
        for _ in range(count):
            with rng.seeded(self.cfg.seed, "probe"):  # each starts as it would alone
                self.probes.append(new_probe(self.features_dim, classes, self.cfg.probe))
        self.tally = ClassTally(count, classes)
        return ProbeGrid(self.probes) if count > 1 else self.probes[0]

    def set_length(self, length: Length, final: bool = True) -> None:
        super().set_length(length, final)
        for probe, rate in zip(self.probes, self._rates(), strict=False):
            self.scale_rate(probe, rate / self.cfg.optimizer.lr)

    def _rates(self) -> list[float]:
        return self.cfg.optimizer.lr_grid or []

    def encode(self, views: Sequence[Tensor], *args: Any, **kwargs: Any) -> list[Any]:
        """(B, D) views are features already, from `precompute`."""
        return list(views) if views[0].dim() == 2 else super().encode(views, *args, **kwargs)

    def _new_encoder(self, net: nn.Module) -> Encoder:
        if net is not self.backbone:
            return super()._new_encoder(net)
        chunk_size = self.cfg.optimizer.micro_batch_size
        encoder = _ProbeEncoder(net, chunk_size, self.cfg.backbone.grad_checkpointing)
        encoder.protocol = self.cfg.probe
        return encoder

    def _normalised(self, inputs: Tensor) -> Tensor:
        return self.probe_norm(widened(inputs)) if self.cfg.probe.batch_norm else inputs

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """`feats`, and the `logits` of the best classifier."""
        assert self.classifier
        with no_cast_cache():
            [inputs] = self.encode([images])
            logits = self.classifier(self._normalised(inputs.detach()))
            return {"feats": _vectors(inputs), "logits": logits}

    def bank_step(self, batch: Batch) -> None:
        self.validation.add_to_bank(_vectors(self.encode(batch.views)[0]), batch.targets)

    def training_step(self, batch: Batch | Sequence[Any], batch_idx: int = 0) -> Tensor:
        """Takes `(images, targets)` too."""
        if len(batch) == 2:
            images, targets = batch
            indexes = torch.arange(len(images)) + distributed.rank() * len(images)
            batch = (indexes, images, targets)
        return super().training_step(batch, batch_idx)

    def compute_loss(self, batch: Batch) -> Output:
        views = batch.views
        targets = [batch.targets] * len(views)
        if self.mixup_func:
            mixed = [self._mixed(view, batch.targets) for view in views]
            views = [images for images, _ in mixed]
            targets = [soft_labels for _, soft_labels in mixed]
        feats = self.encode(views)
        joined = self._normalised(torch.cat(feats))
        wanted = torch.cat(targets)
        best = getattr(self.classifier, "best", 0)
        each = [probe(joined) for probe in self.probes]
        losses = [self._loss(logits, wanted) for logits in each]
        sums = None if self.mixup_func else tally(each[best].detach(), wanted)
        self._pending = torch.stack(losses).sum(), sums
        return Output(losses[best], [_vectors(inputs) for inputs in feats])

    def _loss(self, logits: Tensor, wanted: Tensor) -> Tensor:
        if self.loss_func:
            return self.loss_func(logits, wanted)
        if self.mixup_func:  # its targets are smoothed already
            return F.cross_entropy(logits, wanted.to(logits.dtype))
        losses = F.cross_entropy(
            logits,
            wanted,
            reduction="none",
            label_smoothing=self.cfg.label_smoothing,
            ignore_index=NO_LABEL,
        )
        return losses.mean()

    def _mixed(self, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """timm mixes a batch with its reverse. Reordered so that this pairs neighbours, and with
        one draw for all ranks, the result is the same on any layout."""
        assert self.mixup_func
        if len(images) % 2:
            raise ConfigError(
                f"mixup and cutmix need an even batch on each device, not {len(images)}."
            )
        places = torch.arange(len(images), device=images.device)
        order = torch.cat([places[::2], places[1::2].flip(0)])
        with rng.seeded_libraries(rng.key(self.cfg.seed, "mixup", self.step)):
            mixed, soft = self.mixup_func(images[order], targets[order])
        return mixed[order.argsort()], soft[order.argsort()]

    def _with_probe(self, output: Output, batch: Batch) -> tuple[Tensor, Tensor | None]:
        return vars(self).pop("_pending")

    def _validate(self, feats: Tensor, targets: Tensor) -> None:
        self.validation.add(_vectors(feats), None, targets)
        inputs = self._normalised(feats)
        self.tally.add([probe(inputs) for probe in self.probes], targets)

    def _validated_metrics(self, like: Tensor) -> dict[str, float]:
        best, metrics = self.tally.metrics(self._rates(), like)
        if isinstance(self.classifier, ProbeGrid):
            self.classifier.best = best
        return metrics | super()._validated_metrics(like)


def _vectors(inputs: Tensor) -> Tensor:
    """One vector for each image, for kNN and the logs: an attentive probe's tokens are averaged."""
    return inputs.mean(1) if inputs.dim() == 3 else inputs
