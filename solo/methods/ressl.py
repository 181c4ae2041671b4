from dataclasses import dataclass

import torch.nn.functional as F

from solo.batch import Batch, Output
from solo.config.fields import Positive, PositiveInt, Width
from solo.config.registry import Needs
from solo.losses import ressl_loss_func
from solo.methods.base import register
from solo.methods.momentum import BaseMomentumMethod
from solo.nn import Queue, mlp


@register("ressl")
class ReSSL(BaseMomentumMethod):
    """Relate a strong view to earlier images as the teacher a weak one (Zheng et al., 2021)."""

    @dataclass
    class Config:
        proj_hidden_dim: Width = "auto"
        proj_output_dim: PositiveInt = 256
        proj_batchnorm: bool = True
        queue_size: PositiveInt = 2048
        temperature_q: Positive = 0.1
        temperature_k: Positive = 0.04

    defaults = {"augmentations": "strong_and_weak"}
    needs = Needs(views=2, max_views=2, teacher=True)
    unit_z = True

    def build(self, cfg: Config) -> None:
        widths = self.features_dim, self.width(cfg.proj_hidden_dim), cfg.proj_output_dim
        self.projector = mlp(*widths, batch_norm=cfg.proj_batchnorm)
        self.queue = Queue(cfg.queue_size, cfg.proj_output_dim)

    def compute_loss(self, batch: Batch) -> Output:
        cfg, (strong, weak) = self.options, batch.views
        feats = self.encode([strong])
        q = F.normalize(self.projector(feats[0]), dim=1)
        k = F.normalize(self.teacher_projections([weak])[0], dim=1)
        self.queue.push(k)
        loss = ressl_loss_func(q, k, self.queue.rows, cfg.temperature_q, cfg.temperature_k)
        return Output(loss, feats, metrics={"ressl_loss": loss})
