from typing import Any, Self

import torch
from torch import Tensor

from solo.batch import Batch, Output
from solo.config.registry import Needs
from solo.errors import ConfigError
from solo.eval.probe import tally
from solo.methods.base import BaseMethod


class LinearModel(BaseMethod):
    """Linear evaluation: the probe alone, on a frozen backbone in eval mode."""

    method_name = "linear"
    defaults = {"augmentations": "crop_and_flip"}
    needs = Needs(labels=True)

    def build(self, cfg: Any) -> None:
        if not self.cfg.data.num_classes:
            raise ConfigError("Linear evaluation needs classes: set data.num_classes.")
        self.backbone.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.eval()
        return self

    def compute_loss(self, batch: Batch) -> Output:
        assert self.classifier is not None
        feats, targets = self.encode(batch.views), batch.targets.repeat(len(batch.views))
        sums = tally(self.classifier(torch.cat(feats)), targets)
        self._sums = sums.detach()
        return Output(sums[0] / len(targets), feats)

    def _with_probe(self, output: Output, batch: Batch) -> tuple[Tensor, Tensor | None]:
        return output.loss, self._sums

    def _clipped(self) -> list[Tensor]:
        return list(self.parameters())
