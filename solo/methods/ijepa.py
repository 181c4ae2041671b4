from dataclasses import dataclass, field
from typing import Any

from solo import rng
from solo.batch import Batch, Output
from solo.config.fields import Positive, PositiveInt, Share
from solo.config.registry import Needs
from solo.errors import ConfigError
from solo.losses import ijepa_loss_func
from solo.methods.base import register
from solo.methods.momentum import BaseMomentumMethod
from solo.nn import masks
from solo.nn.tokens import grid_side, take
from solo.nn.vit import PatchPredictor, use_fixed_positions


@register("ijepa")
class IJEPA(BaseMomentumMethod):
    """Predict the teacher's features of blocks from the rest of the image (Assran et al., 2023)."""

    @dataclass
    class Config:
        predictor_dim: PositiveInt = 192
        predictor_depth: PositiveInt = 6
        predictor_num_heads: PositiveInt = 6
        num_targets: PositiveInt = 4
        target_scale: list[Share] = field(default_factory=lambda: [0.15, 0.2])
        target_aspect: list[Positive] = field(default_factory=lambda: [0.75, 1.5])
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
        vit: Any = self.backbone
        if cfg.predictor_dim % cfg.predictor_num_heads:
            raise ConfigError("method_kwargs.predictor_num_heads must divide predictor_dim.")
        for key in ("target_scale", "target_aspect", "context_scale"):
            if len(span := getattr(cfg, key)) != 2 or span[0] > span[1]:
                raise ConfigError(f"method_kwargs.{key} must be [low, high], not {span}.")
        if not self.cfg.backbone.weights:
            use_fixed_positions(vit)
        shape = cfg.predictor_dim, cfg.predictor_depth, cfg.predictor_num_heads
        self.predictor = PatchPredictor(vit.embed_dim, vit.embed_dim, *shape)

    def compute_loss(self, batch: Batch) -> Output:
        cfg, feats, loss = self.options, [], batch.views[0].new_zeros(())
        sizes = cfg.num_targets, cfg.target_scale, cfg.target_aspect, cfg.context_scale
        for number, view in enumerate(batch.global_views):
            (places, total), side = self.places_in_batch(len(view)), grid_side(self.backbone, view)
            key = rng.key(self.cfg.seed, "masks", self.step, number)
            drawn = masks.context_and_targets(key, total, side, *sizes)
            context, wanted = (masks.sent(array[places], view) for array in drawn)
            [seen] = self.encode([view], masks=[context], tokens=True)
            [whole] = self.encode([view], net=self.momentum_backbone, tokens=True)
            predicted = self.predictor(seen, context, wanted, side)
            loss = loss + ijepa_loss_func(predicted, take(whole.patches, wanted.flatten(1)))
            feats.append(seen.pooled)
        return Output(loss / len(feats), feats, metrics={"prediction_loss": loss / len(feats)})
