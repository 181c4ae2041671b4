from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from solo import distributed
from solo.batch import Batch, Output
from solo.config.fields import Auto, Count, NonNegative, Positive, PositiveInt
from solo.config.registry import Needs
from solo.losses import swav_loss_func
from solo.methods.base import BaseMethod, register
from solo.nn import Prototypes, Queue, mlp, sinkhorn
from solo.schedules import span


@register("swav")
class SwAV(BaseMethod):
    """Predict a large view's balanced cluster assignment from the others (Caron et al., 2020)."""

    @dataclass
    class Config:
        proj_hidden_dim: PositiveInt = 2048
        proj_output_dim: PositiveInt = 128
        num_prototypes: PositiveInt = 512
        temperature: Positive = 0.1
        sk_epsilon: Positive = 0.03
        sk_iters: PositiveInt = 3
        queue_size: Count = 3840
        epoch_queue_starts: NonNegative = 15.0
        freeze_prototypes_epochs: NonNegative | Auto = "auto"  # 1, or 1% of the run

    defaults = {"augmentations": "multicrop"}
    needs = Needs(views=2, compares_samples=True, rate=0.7)

    def build(self, cfg: Config) -> None:
        self.projector = mlp(self.features_dim, cfg.proj_hidden_dim, cfg.proj_output_dim)
        self.prototypes = Prototypes(cfg.proj_output_dim, cfg.num_prototypes)
        self.freeze(self.prototypes, *span(cfg.freeze_prototypes_epochs, auto=(1, 0.01)))
        shape = cfg.queue_size, self.cfg.num_global_views, cfg.proj_output_dim
        self.queue = Queue(*shape) if cfg.queue_size else None

    def compute_loss(self, batch: Batch) -> Output:
        feats = self.encode(batch.views)
        z = F.normalize(self.projector(torch.cat(feats)), dim=1).unflatten(0, (len(feats), -1))
        codes = self.assign(z[: len(batch.global_views)].transpose(0, 1))
        loss = swav_loss_func(self.prototypes(z).unbind(), codes.unbind(), self.options.temperature)
        return Output(loss, feats, metrics={"swav_loss": loss})

    @torch.no_grad()
    def assign(self, z: Tensor) -> Tensor:
        """(B, G, D) -> (G, B, K), balanced over the global batch and, later on, the queue."""
        cfg, rows = self.options, self.queue.push(z) if self.queue else distributed.gather(z)
        size = len(rows)
        if self.queue and self.step >= cfg.epoch_queue_starts * self.length.steps_per_epoch:
            rows = torch.cat([rows, self.queue.rows])
        codes = sinkhorn(self.prototypes(rows.transpose(0, 1)), cfg.sk_epsilon, cfg.sk_iters)
        return distributed.own_rows(codes.transpose(0, 1)[:size]).transpose(0, 1)

    def project(self, feats: Tensor) -> dict[str, Tensor]:
        z = F.normalize(self.projector(feats), dim=1)
        return {"z": z, "p": self.prototypes(z)}
