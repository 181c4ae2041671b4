from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from solo.backbones import load_backbone
from solo.backbones.build import feature_width
from solo.batch import Batch, Output
from solo.config.auto import patch_size, rounded
from solo.config.fields import Auto, NonNegative, PathText, PositiveInt
from solo.config.registry import Needs
from solo.errors import ConfigError
from solo.losses import distill_loss_func
from solo.methods.base import BaseMethod, register
from solo.nn.tokens import patch_width


@register("distill")
class Distill(BaseMethod):
    """Match a frozen model's global and patch features, as AM-RADIO (Ranzinger et al., 2024)."""

    @dataclass
    class Config:
        teacher: PathText = "facebook/dinov2-small"  # any MODEL
        teacher_size: PositiveInt | Auto = "auto"  # its own, but at most 2.5 times the student's
        patch_loss_weight: NonNegative = 0.5

    defaults = {
        "augmentations": [{"rrc": {"crop_min_scale": 0.5}, "horizontal_flip": {"prob": 0.5}}]
    }
    needs = Needs(frozen_teacher=True, small_views=False, rate=2)

    def build(self, cfg: Config) -> None:
        self.teacher = self.add_frozen(load_backbone(cfg.teacher))
        ours, theirs = self.spec, vars(self.teacher)["spec"]
        if len(ours.mean) != len(theirs.mean) and len(ours.mean) != 1:
            raise ConfigError(f"data.channels must be {len(theirs.mean)} for {cfg.teacher}.")
        enlarged = rounded(2.5 * ours.input_size, patch_size(theirs.architecture, theirs.kwargs))
        asked = cfg.teacher_size
        self.teacher_size = min(enlarged, theirs.input_size) if asked == "auto" else asked
        width = feature_width(
            self.teacher, theirs, {self.teacher_size}, "method_kwargs.teacher_size"
        )
        self.projector = nn.Linear(self.features_dim, width)
        if cfg.patch_loss_weight:
            self.patch_projector = nn.Linear(
                patch_width(self.backbone, len(ours.mean), ours.input_size),
                patch_width(self.teacher, len(theirs.mean), self.teacher_size),
            )
        mean, std, new_mean, new_std = (
            torch.tensor(v)[:, None, None] for v in (ours.mean, ours.std, theirs.mean, theirs.std)
        )
        self.register_buffer("gain", std / new_std, persistent=False)
        self.register_buffer("offset", (mean - new_mean) / new_std, persistent=False)

    def for_teacher(self, view: Tensor) -> Tensor:
        """The same pixels, at the teacher's size and in its normalisation."""
        if view.shape[-1] != self.teacher_size:
            view = F.interpolate(view, self.teacher_size, mode="bicubic", antialias=True)
        return view * self.get_buffer("gain") + self.get_buffer("offset")

    def compute_loss(self, batch: Batch) -> Output:
        views, weight = batch.global_views, self.options.patch_loss_weight
        shown = [self.for_teacher(view) for view in views]
        if not weight:
            feats = self.encode(views)
            targets = torch.cat(self.encode(shown, net=self.teacher))
            loss = distill_loss_func(self.projector(torch.cat(feats)), targets)
            return Output(loss, feats, metrics={"global_loss": loss})
        student = self.encode(views, tokens=True)
        teacher = self.encode(shown, net=self.teacher, tokens=True)
        ours, theirs = ([torch.cat(p) for p in zip(*t, strict=True)] for t in (student, teacher))
        whole = distill_loss_func(self.projector(ours[0]), theirs[0])
        patch = distill_loss_func(self.patch_projector(ours[2]), theirs[2])
        feats = [view.pooled for view in student]
        return Output(whole + weight * patch, feats, {"global_loss": whole, "patch_loss": patch})
