from dataclasses import dataclass

from solo.batch import Batch, Output
from solo.config.fields import Positive, PositiveInt, Width
from solo.config.registry import Needs
from solo.losses import nnclr_loss_func
from solo.methods.base import BaseMethod, register
from solo.nn import Queue, mlp, per_view


@register("nnclr")
class NNCLR(BaseMethod):
    """Contrast a view with the other view's nearest neighbour (Dwibedi et al., 2021)."""

    @dataclass
    class Config:
        proj_hidden_dim: Width = "auto"
        proj_output_dim: PositiveInt = 256
        pred_hidden_dim: Width = "auto"
        queue_size: PositiveInt = 8192
        temperature: Positive = 0.2

    defaults = {"augmentations": "asymmetric"}
    needs = Needs(views=2, max_views=2, compares_samples=True)
    unit_z = True

    def build(self, cfg: Config) -> None:
        hidden, out = self.width(cfg.proj_hidden_dim), cfg.proj_output_dim
        self.projector = mlp(self.features_dim, hidden, hidden, out, last_norm="affine")
        self.predictor = mlp(out, self.width(cfg.pred_hidden_dim), out)
        self.queue = Queue(cfg.queue_size, out)

    def compute_loss(self, batch: Batch) -> Output:
        feats, t = self.encode(batch.views), self.options.temperature
        z1, z2 = per_view(self.projector, feats)
        p1, p2 = per_view(self.predictor, [z1, z2])
        near1, near2, accuracy = self.queue.exchange(z1, z2, batch.targets)
        loss = (nnclr_loss_func(near1[:, 0], p2, t) + nnclr_loss_func(near2[:, 0], p1, t)) / 2
        return Output(loss, feats, metrics={"nnclr_loss": loss, "nn_acc": accuracy})
