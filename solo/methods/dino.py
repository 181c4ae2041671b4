from dataclasses import dataclass

import torch

from solo.batch import Batch, Output
from solo.config.fields import Auto, NonNegative, Positive, PositiveInt, Probability
from solo.config.registry import Needs
from solo.losses import DINOLoss
from solo.methods.base import register
from solo.methods.self_distillation import SelfDistillation
from solo.nn.batchnorm import batch_norms


@register("dino")
class DINO(SelfDistillation):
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
        normalised = bool(batch_norms(self.backbone))
        use_bn = normalised if cfg.use_bn_in_head == "auto" else cfg.use_bn_in_head
        self.add_head("head", self.features_dim, use_bn)
        self.dino_loss_func = DINOLoss(
            cfg.num_prototypes,
            student_temp=cfg.student_temperature,
            center_momentum=cfg.center_momentum,
            defer_center=True,
        )
        self.clip_each_gradient(cfg.clip_grad)

    def compute_loss(self, batch: Batch) -> Output:
        temperature = self.teacher_temperature(self.options.teacher_temperature)
        feats = self.encode(batch.views)
        teacher_feats = self.encode(batch.global_views, net=self.momentum_backbone)
        student, teacher = self.head(torch.cat(feats)), self.momentum_head(torch.cat(teacher_feats))
        self.dino_loss_func.num_large_crops = len(teacher_feats)
        loss = self.dino_loss_func(student, teacher, temperature)
        return Output(loss, feats, metrics={"dino_loss": loss, "teacher_temp": temperature})
