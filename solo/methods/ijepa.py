import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from solo import rng
from solo.backbones.families import vit_adapter_for
from solo.batch import Batch, Output
from solo.config.fields import Positive, Repeats, Share, Size
from solo.config.registry import Needs
from solo.errors import ConfigError
from solo.losses import ijepa_loss_func
from solo.methods.base import register
from solo.methods.momentum import BaseMomentumMethod
from solo.nn import masks
from solo.nn.tokens import Tokens, take
from solo.nn.vit import PatchPredictor

_CONTEXT_LENGTHS = 8  # that a compiled run can meet; a recipe meets two or three


@register("ijepa")
class IJEPA(BaseMomentumMethod):
    """Predict the teacher's features of blocks from the rest of the image (Assran et al., 2023)."""

    @dataclass
    class Config:
        predictor_dim: Size = 192  # The width of the predictor.
        predictor_depth: Repeats = 6  # The number of blocks in the predictor.
        predictor_num_heads: Repeats = 6  # The predictor's attention heads.
        num_targets: Repeats = 4  # The number of target blocks in an image.
        # The range of a target block's area, as fractions of the image.
        target_scale: list[Share] = field(default_factory=lambda: [0.15, 0.2])
        # The range of a target block's aspect ratio.
        target_aspect: list[Positive] = field(default_factory=lambda: [0.75, 1.5])
        # The range of the context block's area, as fractions of the image.
        context_scale: list[Share] = field(default_factory=lambda: [0.85, 1.0])

    defaults = {
        "backbone": {
            "name": "vit_small",
            "kwargs": {"class_token": False, "global_pool": "avg", "fc_norm": False},
        },
        "augmentations": [{"rrc": {"crop_min_scale": 0.3}}],
        "optimizer": {"weight_decay": 0.04, "final_weight_decay": 0.4},
    }
    needs = Needs(
        vit=True, teacher=True, keeps_teacher=True, small_views=False, teacher_turnovers=2
    )

    def build(self, cfg: Config) -> None:
        if cfg.predictor_dim % cfg.predictor_num_heads:
            raise ConfigError("method_kwargs.predictor_num_heads must divide predictor_dim.")
        for key in ("target_scale", "target_aspect", "context_scale"):
            span = getattr(cfg, key)
            if len(span) != 2 or span[0] > span[1]:
                raise ConfigError(f"method_kwargs.{key} must be [low, high], not {span}.")
        vit = vit_adapter_for(self.backbone)
        if not self.cfg.backbone.weights:
            vit.use_fixed_positions()
        self.predictor = PatchPredictor(
            inputs=vit.width,
            outputs=vit.width,
            width=cfg.predictor_dim,
            depth=cfg.predictor_depth,
            heads=cfg.predictor_num_heads,
        )

    def compute_loss(self, batch: Batch) -> Output:
        views = batch.global_views
        feats = []
        losses = []
        for view, (context, targets) in zip(views, self.draw_masks(views), strict=True):
            padded = self.static_shapes
            [seen] = self.encode([view], masks=[context], tokens=True, padded=padded)
            [whole] = self.encode([view], net=self.momentum_backbone, tokens=True)
            losses.append(self.prediction_loss(view, seen, whole, context, targets))
            feats.append(seen.pooled)
        loss = torch.stack(losses).mean()
        return Output(loss, feats, metrics={"prediction_loss": loss})

    def prediction_loss(
        self, view: Tensor, seen: Tokens, whole: Tokens, context: Tensor, targets: Tensor
    ) -> Tensor:
        grid = vit_adapter_for(self.backbone).grid(view)
        if not self.static_shapes:
            predicted = self.predictor(seen, context, targets, grid)
            return ijepa_loss_func(predicted, take(whole.patches, targets.flatten(1)))
        valid = targets >= 0
        targets = targets.clamp(min=0)
        predicted = self.predictor(seen, context.clamp(min=0), targets, grid, context >= 0, valid)
        return ijepa_loss_func(predicted, take(whole.patches, targets.flatten(1)), valid.flatten(1))

    @torch.compiler.disable  # it runs on the host
    def draw_masks(self, views: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """For each view, the (B, K) positions of its context and (B, N, T) of its targets.

        Their lengths change from step to step. For the compiler they are padded to a few.
        """
        cfg = self.options
        places, total = self.places_in_batch(len(views[0]))
        side, _ = vit_adapter_for(self.backbone).grid(views[0])
        drawn = []
        for number, view in enumerate(views):
            context, targets = masks.context_and_targets(
                rng.key(self.cfg.seed, "masks", self.step, number),
                total,
                side,
                cfg.num_targets,
                cfg.target_scale,
                cfg.target_aspect,
                cfg.context_scale,
            )
            if self.static_shapes:
                multiple = math.ceil(side**2 / _CONTEXT_LENGTHS)
                context = masks.padded(context, math.ceil(context.shape[1] / multiple) * multiple)
                largest = masks.largest_target(side, cfg.target_scale, cfg.target_aspect)
                targets = masks.padded(targets, max(largest, targets.shape[2]))
            drawn.append((masks.sent(context[places], view), masks.sent(targets[places], view)))
        return drawn
