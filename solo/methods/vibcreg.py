from dataclasses import dataclass

from torch import nn

from solo.batch import Batch, Output
from solo.config.fields import NonNegative, Width
from solo.config.registry import Needs
from solo.losses import vibcreg_loss_func
from solo.methods.base import BaseMethod, register
from solo.nn import IterNorm, mlp, per_view


@register("vibcreg")
class VIbCReg(BaseMethod):
    """VICReg with correlations, and a whitening layer after the projector (Lee and Aune, 2021)."""

    @dataclass
    class Config:
        proj_hidden_dim: Width = "auto"
        proj_output_dim: Width = "auto"
        sim_loss_weight: NonNegative = 25.0
        var_loss_weight: NonNegative = 25.0
        cov_loss_weight: NonNegative = 200.0
        iternorm: bool = True

    defaults = {"augmentations": "asymmetric"}
    needs = Needs(views=2, max_views=2, compares_samples=True)

    def build(self, cfg: Config) -> None:
        hidden, out = self.width(cfg.proj_hidden_dim), self.width(cfg.proj_output_dim)
        self.projector = mlp(self.features_dim, hidden, hidden, out, activation=nn.GELU)
        if cfg.iternorm:
            self.projector.append(IterNorm(out))
        self.weights = cfg.sim_loss_weight, cfg.var_loss_weight, cfg.cov_loss_weight

    def compute_loss(self, batch: Batch) -> Output:
        feats = self.encode(batch.views)
        z1, z2 = per_view(self.projector, feats)
        loss = vibcreg_loss_func(z1, z2, *self.weights)
        return Output(loss, feats, metrics={"vibcreg_loss": loss})
