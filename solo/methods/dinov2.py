import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from solo.batch import Batch, Output
from solo.config.fields import Auto, Count, NonNegative, Positive, PositiveInt, Probability, Share
from solo.config.registry import Needs
from solo.losses import gram_loss_func, koleo_loss_func
from solo.methods.base import register
from solo.methods.masked_dino import MaskedDINO
from solo.nn import teacher
from solo.nn.tokens import Tokens


@register("dinov2")
class DINOv2(MaskedDINO):
    """iBOT with Sinkhorn's targets and a term that spreads the batch (Oquab et al., 2024)."""

    @dataclass
    class Config:
        proj_hidden_dim: PositiveInt = 512
        proj_output_dim: PositiveInt = 128
        num_prototypes: PositiveInt = 1024
        num_layers: PositiveInt | Auto = "auto"  # 3, or 2 for small images
        use_bn_in_head: bool | Auto = "auto"  # the class token's alone; for small images
        norm_last_layer: bool = True
        separate_heads: bool = True  # for the class token and for the patches
        centering: Literal["sinkhorn", "mean"] = "sinkhorn"
        patch_loss_weight: NonNegative = 1.0
        koleo_weight: NonNegative = 0.1
        mask_probability: Probability = 0.5  # that a view has hidden patches
        min_mask_ratio: Share = 0.1
        max_mask_ratio: Share = 0.5
        student_temperature: Positive = 0.1
        teacher_temperature: Positive = 0.04
        warmup_teacher_temperature: Positive = 0.04
        warmup_teacher_temperature_epochs: NonNegative | Auto = "auto"  # 30, or 30% of the run
        freeze_last_layer: NonNegative | Auto = "auto"  # in epochs: 1, or 1% of the run
        center_momentum: Probability = 0.9
        clip_grad: NonNegative = 3.0
        patch_embed_rate: NonNegative = 0.2  # as a share of what layer decay leaves it
        gram_weight: NonNegative = 0.0  # DINOv3's anchoring of the patches' similarities
        gram_start: Probability = 0.0  # the share of the run after which the teacher is the anchor
        gram_every: Count = 0  # steps between renewals of the anchor; 0 is never

    defaults = {
        "backbone": {"name": "vit_small", "kwargs": {"reg_tokens": 4}},
        "augmentations": "multicrop",
        "optimizer": {"weight_decay": 0.04, "final_weight_decay": 0.4, "layer_decay": 0.9},
    }
    needs = Needs(
        views=2,
        vit=True,
        teacher=True,
        keeps_teacher=True,
        compares_samples=True,
        teacher_turnovers=12,
    )

    def build(self, cfg: Config) -> None:
        self.build_heads(cfg, cfg.separate_heads, sinkhorn=cfg.centering == "sinkhorn")
        self.scale_rate(self.backbone.get_submodule("patch_embed"), cfg.patch_embed_rate)
        self.anchor = (
            self.add_frozen(teacher.teacher_of(self.backbone)) if cfg.gram_weight else None
        )

    def compute_loss(self, batch: Batch) -> Output:
        cfg = self.options
        temperature = self.teacher_temperature(cfg.teacher_temperature)
        student, dino, patch = self.match_teacher(batch, temperature, temperature)
        feats = [view.pooled for view in student]
        koleo = torch.stack([koleo_loss_func(f) for f in feats]).sum()
        loss = dino + cfg.patch_loss_weight * patch + cfg.koleo_weight * koleo
        terms = {"dino_loss": dino, "ibot_loss": patch, "koleo_loss": koleo}
        if self.anchor and self.steps_anchored() >= 0:
            terms["gram_loss"] = self.gram_loss(batch, student)
            loss = loss + cfg.gram_weight * terms["gram_loss"]
        return Output(loss, feats, metrics={**terms})

    def gram_loss(self, batch: Batch, student: list[Tokens]) -> Tensor:
        anchored = self.encode(batch.global_views, net=self.anchor, tokens=True)
        return gram_loss_func(*(torch.cat([v.patches for v in t]) for t in (student, anchored)))

    def steps_anchored(self) -> int:
        return self.step - math.ceil(self.steps_in(share=self.options.gram_start))

    def step_finished(self) -> None:
        since, every = self.steps_anchored() + 1, self.options.gram_every
        if self.anchor and (since == 0 or (since > 0 and every and since % every == 0)):
            teacher.follow([(self.momentum_backbone, self.anchor)], tau=0)
