from dataclasses import dataclass

import torch

from solo.batch import Batch, Output
from solo.config.fields import Positive, Size
from solo.config.registry import Needs
from solo.losses import simclr_loss_func
from solo.methods.base import BaseMethod, register
from solo.nn import mlp, per_view


@register("simclr")
class SimCLR(BaseMethod):
    """Tell an image's other view from all other images in the batch (Chen et al., 2020)."""

    @dataclass
    class Config:
        proj_hidden_dim: Size = 2048  # The hidden width of the projection head.
        proj_output_dim: Size = 256  # The output width of the projection head.
        proj_batchnorm: bool = True  # Use BatchNorm in the projection head.
        temperature: Positive = 0.2  # The temperature of the softmax in the loss.

    needs = Needs(views=2, compares_samples=True)

    def build(self, cfg: Config) -> None:
        self.projector = mlp(
            self.features_dim,
            cfg.proj_hidden_dim,
            cfg.proj_output_dim,
            batch_norm=cfg.proj_batchnorm,
        )
        self.temperature = cfg.temperature

    def compute_loss(self, batch: Batch) -> Output:
        feats = self.encode(batch.views)
        z = torch.cat(per_view(self.projector, feats))
        loss = simclr_loss_func(z, batch.indexes.repeat(len(feats)), self.temperature)
        return Output(loss, feats, metrics={"nce_loss": loss})
