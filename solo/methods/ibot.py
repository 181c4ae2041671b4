from dataclasses import dataclass

from solo.batch import Batch, Output
from solo.config.fields import Auto, NonNegative, Positive, PositiveInt, Probability, Share
from solo.config.registry import Needs
from solo.methods.base import register
from solo.methods.masked_dino import MaskedDINO


@register("ibot")
class IBOT(MaskedDINO):
    """DINO, and the teacher's prototypes for patches that are hidden (Zhou et al., 2022)."""

    @dataclass
    class Config:
        proj_hidden_dim: PositiveInt = 512
        proj_output_dim: PositiveInt = 128
        num_prototypes: PositiveInt = 1024
        num_layers: PositiveInt | Auto = "auto"  # 3, or 2 for small images
        use_bn_in_head: bool | Auto = "auto"  # the class token's alone; for small images
        norm_last_layer: bool = True
        patch_loss_weight: NonNegative = 1.0
        mask_probability: Probability = 0.5  # that a view has hidden patches
        min_mask_ratio: Share = 0.1
        max_mask_ratio: Share = 0.5
        student_temperature: Positive = 0.1
        teacher_temperature: Positive = 0.04
        teacher_patch_temperature: Positive = 0.04
        warmup_teacher_temperature: Positive = 0.04
        warmup_teacher_temperature_epochs: NonNegative | Auto = "auto"  # 30, or 30% of the run
        freeze_last_layer: NonNegative | Auto = "auto"  # in epochs: 1, or 1% of the run
        center_momentum: Probability = 0.9
        clip_grad: NonNegative = 3.0

    defaults = {
        "backbone": {"name": "vit_small"},
        "augmentations": "multicrop",
        "optimizer": {"weight_decay": 0.04, "final_weight_decay": 0.4},
    }
    needs = Needs(views=2, vit=True, teacher=True, keeps_teacher=True, teacher_turnovers=12)

    def build(self, cfg: Config) -> None:
        self.build_heads(cfg, separate=False, sinkhorn=False)

    def compute_loss(self, batch: Batch) -> Output:
        cfg = self.options
        ends = cfg.teacher_temperature, cfg.teacher_patch_temperature
        student, dino, patch = self.match_teacher(batch, *map(self.teacher_temperature, ends))
        feats, metrics = [view.pooled for view in student], {"dino_loss": dino, "ibot_loss": patch}
        return Output(dino + cfg.patch_loss_weight * patch, feats, metrics={**metrics})
