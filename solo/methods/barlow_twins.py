from dataclasses import dataclass

from solo.batch import Batch, Output
from solo.config.fields import NonNegative, Positive, PositiveInt
from solo.config.registry import Needs
from solo.losses import barlow_loss_func
from solo.methods.base import BaseMethod, register
from solo.nn import mlp


@register("barlow_twins")
class BarlowTwins(BaseMethod):
    """Make the cross-correlation of two views the identity (Zbontar et al., 2021)."""

    @dataclass
    class Config:
        proj_hidden_dim: PositiveInt = 2048
        proj_output_dim: PositiveInt = 2048
        lamb: NonNegative = 0.0051
        scale_loss: Positive = 0.024

    defaults = {"augmentations": "asymmetric"}
    needs = Needs(views=2, max_views=2, compares_samples=True)

    def build(self, cfg: Config) -> None:
        self.projector = mlp(self.features_dim, *[cfg.proj_hidden_dim] * 2, cfg.proj_output_dim)

    def compute_loss(self, batch: Batch) -> Output:
        feats = self.encode(batch.views)
        z1, z2 = map(self.projector, feats)
        loss = barlow_loss_func(z1, z2, self.options.lamb, self.options.scale_loss)
        return Output(loss, feats, metrics={"barlow_loss": loss})
