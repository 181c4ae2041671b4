"""Supervised training on top of a pretrained backbone."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from timm.data import Mixup
from torch import Tensor, nn

from solo import distributed, rng
from solo.batch import NO_LABEL, Batch, Output
from solo.config.load import Source
from solo.config.registry import Needs
from solo.errors import ConfigError
from solo.eval.probe import tally
from solo.methods.base import BaseMethod


class LinearModel(BaseMethod):
    """A linear classifier on a frozen backbone in eval mode, unless `finetune` is set.

    `LinearModel(cfg)`, or as in solo-learn `LinearModel(backbone, cfg, loss_func, mixup_func)`.
    """

    method_name = "linear"
    defaults = {"augmentations": "crop_and_flip"}
    needs = Needs(labels=True)

    def __init__(
        self,
        backbone: nn.Module | Source = None,
        cfg: Source = None,
        loss_func: Callable[[Tensor, Tensor], Tensor] | None = None,
        mixup_func: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None,
    ) -> None:
        if isinstance(backbone, nn.Module):
            super().__init__(cfg, backbone)
        else:
            super().__init__(cfg if backbone is None else backbone)
        own = self.cfg
        if mixup_func is None and (own.mixup or own.cutmix):
            classes, smoothing = own.data.num_classes or 0, own.label_smoothing
            mixup_func = Mixup(
                own.mixup, own.cutmix, label_smoothing=smoothing, num_classes=classes
            )
        self.loss_func, self.mixup_func = loss_func, mixup_func
        self._sums: Tensor | None = None

    def build(self, cfg: Any) -> None:
        if not self.cfg.data.num_classes:
            raise ConfigError("Linear evaluation needs classes: set data.num_classes.")
        self.backbone.requires_grad_(self.cfg.finetune).train(self.cfg.finetune)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.train(mode and self.cfg.finetune)
        return self

    def training_step(self, batch: Sequence[Any], batch_idx: int = 0) -> Tensor:
        """Takes `(images, targets)` too."""
        if len(batch) == 2:
            images, targets = batch
            batch = torch.arange(len(images)) + distributed.rank() * len(images), images, targets
        return super().training_step(batch, batch_idx)

    def compute_loss(self, batch: Batch) -> Output:
        assert self.classifier is not None
        views, targets = batch.views, [batch.targets] * len(batch.views)
        if self.mixup_func:
            views, targets = map(
                list, zip(*(self._mixed(v, batch.targets) for v in views), strict=True)
            )
        feats, wanted = self.encode(views), torch.cat(targets)
        logits = self.classifier(torch.cat(feats))
        self._sums = None if self.mixup_func else tally(logits.detach(), wanted)
        if self.loss_func:
            return Output(self.loss_func(logits, wanted), feats)
        if self.mixup_func:  # its targets are smoothed already
            return Output(F.cross_entropy(logits, wanted.to(logits.dtype)), feats)
        how: Any = {"label_smoothing": self.cfg.label_smoothing, "ignore_index": NO_LABEL}
        return Output(F.cross_entropy(logits, wanted, reduction="none", **how).mean(), feats)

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
        return output.loss, self._sums

    def _clipped(self) -> list[Tensor]:
        return list(self.parameters())
