from dataclasses import dataclass

import torch
from torch import Tensor

from solo import schedules
from solo.batch import Batch, Output
from solo.config.auto import SMALL_SIDE
from solo.config.fields import Auto, NonNegative, Positive, PositiveInt, Probability
from solo.config.registry import Needs
from solo.losses import DINOLoss
from solo.methods.base import register
from solo.methods.momentum import BaseMomentumMethod
from solo.nn import DINOHead
from solo.nn.batchnorm import batch_norms


@register("dino")
class DINO(BaseMomentumMethod):
    """Match, from any crop, a slow teacher's prototypes for a large one (Caron et al., 2021)."""

    @dataclass
    class Config:
        proj_hidden_dim: PositiveInt = 2048
        proj_output_dim: PositiveInt = 128
        num_prototypes: PositiveInt = 1024
        num_layers: PositiveInt | Auto = "auto"  # 3, or 2 for small images
        use_bn_in_head: bool | Auto = "auto"  # if the backbone has BatchNorm
        norm_last_layer: bool = True
        student_temperature: Positive = 0.1
        teacher_temperature: Positive = 0.04
        warmup_teacher_temperature: Positive = 0.04
        warmup_teacher_temperature_epochs: NonNegative | Auto = "auto"  # 30, or 30% of the run
        freeze_last_layer: NonNegative | Auto = "auto"  # in epochs: 1, or 1% of the run
        center_momentum: Probability = 0.9
        clip_grad: NonNegative = 3.0

    defaults = {
        "augmentations": "multicrop",
        "optimizer": {"weight_decay": 0.04, "final_weight_decay": 0.4},
    }
    needs = Needs(views=2, teacher=True, keeps_teacher=True, rate=0.7, teacher_turnovers=12)

    def build(self, cfg: Config) -> None:
        small, normalised = self.spec.input_size <= SMALL_SIDE, bool(batch_norms(self.backbone))
        layers = (2 if small else 3) if cfg.num_layers == "auto" else cfg.num_layers
        use_bn = normalised if cfg.use_bn_in_head == "auto" else cfg.use_bn_in_head
        widths = {"hidden_dim": cfg.proj_hidden_dim, "bottleneck_dim": cfg.proj_output_dim}
        self.head = DINOHead(
            self.features_dim,
            cfg.num_prototypes,
            use_bn,
            cfg.norm_last_layer,
            layers,
            **widths,
        )
        self.momentum_head = self.add_teacher(self.head)
        self.dino_loss_func = DINOLoss(
            cfg.num_prototypes,
            student_temp=cfg.student_temperature,
            center_momentum=cfg.center_momentum,
            defer_center=True,
        )
        self.freeze(self.head.last_layer, *schedules.span(cfg.freeze_last_layer, auto=(1, 0.01)))
        self.clip_each_gradient(cfg.clip_grad)

    def compute_loss(self, batch: Batch) -> Output:
        cfg = self.options
        warmup = self.steps_in(
            *schedules.span(cfg.warmup_teacher_temperature_epochs, auto=(30, 0.3))
        )
        start, end = cfg.warmup_teacher_temperature, cfg.teacher_temperature
        temperature = schedules.linear(start, end, self.step, warmup)
        feats = self.encode(batch.views)
        teacher_feats = self.encode(batch.global_views, net=self.momentum_backbone)
        student, teacher = self.head(torch.cat(feats)), self.momentum_head(torch.cat(teacher_feats))
        self.dino_loss_func.num_large_crops = len(teacher_feats)
        loss = self.dino_loss_func(student, teacher, temperature)
        return Output(loss, feats, metrics={"dino_loss": loss, "teacher_temp": temperature})

    def project(self, feats: Tensor) -> dict[str, Tensor]:
        return {"z": self.head(feats)}

    def momentum_project(self, feats: Tensor) -> dict[str, Tensor]:
        return {"z": self.momentum_head(feats)}
