from dataclasses import dataclass
from itertools import combinations
from typing import Annotated

import torch

from solo import distributed, rng
from solo.batch import Batch, Output
from solo.config.fields import PositiveInt, Probability, Range
from solo.config.registry import Needs
from solo.errors import log
from solo.losses import wmse_loss_func
from solo.methods.base import BaseMethod, register
from solo.nn import mlp, per_view, whiten


@register("wmse")
class WMSE(BaseMethod):
    """Pull an image's views together after whitening each (Ermolov et al., 2021)."""

    @dataclass
    class Config:
        proj_hidden_dim: PositiveInt = 1024
        proj_output_dim: PositiveInt = 64
        whitening_size: Annotated[int, Range(2)] = 128  # images that are whitened together
        whitening_iters: PositiveInt = 1
        whitening_eps: Probability = 0.0

    needs = Needs(views=2, small_views=False, compares_samples=True, rate=0.7)

    def build(self, cfg: Config) -> None:
        self.projector = mlp(self.features_dim, cfg.proj_hidden_dim, cfg.proj_output_dim)

    def compute_loss(self, batch: Batch) -> Output:
        cfg, feats = self.options, self.encode(batch.global_views)
        z = torch.stack(per_view(self.projector, feats), dim=1)
        # Every rank computes the whole loss, on random slices of the global batch.
        z = distributed.gather(z)
        slices = max(1, len(z) // cfg.whitening_size)
        if self.step == 0 and len(z) // slices <= z.shape[2] and not cfg.whitening_eps:
            log.warning("Whitening needs more images than method_kwargs.proj_output_dim to learn.")
        terms = []
        for turn in range(cfg.whitening_iters):
            key = rng.key(self.cfg.seed, "slices", self.step, turn)
            order = rng.split(key, torch.arange(len(z), device=z.device)).argsort()
            parts = z[order].transpose(0, 1).tensor_split(slices, dim=1)
            views = torch.cat([whiten(part, cfg.whitening_eps) for part in parts], dim=1)
            terms += [wmse_loss_func(a, b) for a, b in combinations(views, 2)]
        loss = torch.stack(terms).mean()
        return Output(loss, feats, metrics={"wmse_loss": loss})
