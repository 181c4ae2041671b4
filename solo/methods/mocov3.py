from dataclasses import dataclass

from torch import Tensor

from solo.batch import Batch, Output
from solo.config.fields import Positive, PositiveInt, Width
from solo.config.registry import Needs
from solo.losses import mocov3_loss_func
from solo.methods.base import register
from solo.methods.momentum import BaseMomentumMethod
from solo.nn import mlp, per_view
from solo.nn.tokens import is_vit
from solo.nn.vit import use_fixed_positions, xavier_init


@register("mocov3")
class MoCoV3(BaseMomentumMethod):
    """Tell the teacher's key from the others in the batch (Chen et al., 2021)."""

    @dataclass
    class Config:
        proj_hidden_dim: Width = "auto"
        proj_output_dim: PositiveInt = 256
        pred_hidden_dim: Width = "auto"
        temperature: Positive = 0.2
        freeze_patch_embed: bool = True  # of a ViT, which steadies its training

    defaults = {"augmentations": "asymmetric"}
    needs = Needs(views=2, max_views=2, teacher=True, compares_samples=True, teacher_turnovers=60)

    def build(self, cfg: Config) -> None:
        deep, out = "resnet" not in self.spec.architecture, cfg.proj_output_dim
        hidden = [self.width(cfg.proj_hidden_dim)] * (2 if deep else 1)
        self.projector = mlp(self.features_dim, *hidden, out, last_norm="plain")
        widths = out, self.width(cfg.pred_hidden_dim), out
        self.predictor = mlp(*widths, last_norm="plain" if deep else None)
        if is_vit(self.backbone):
            if not self.cfg.backbone.weights:
                xavier_init(self.backbone)
                use_fixed_positions(self.backbone)
            self.backbone.get_submodule("patch_embed").requires_grad_(not cfg.freeze_patch_embed)

    def compute_loss(self, batch: Batch) -> Output:
        feats, t = self.encode(batch.views), self.options.temperature
        q1, q2 = per_view(self.predictor, per_view(self.projector, feats))
        k1, k2 = self.teacher_projections(batch.views)
        loss = mocov3_loss_func(q1, k2, t) + mocov3_loss_func(q2, k1, t)
        return Output(loss, feats, metrics={"contrastive_loss": loss})

    def project(self, feats: Tensor) -> dict[str, Tensor]:
        z = self.projector(feats)
        return {"z": z, "q": self.predictor(z)}

    def momentum_project(self, feats: Tensor) -> dict[str, Tensor]:
        return {"k": self.momentum_projector(feats)}
