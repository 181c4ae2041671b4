"""What iBOT and DINOv2 share: DINO on the class token, and on patches hidden from the student."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from solo import rng
from solo.backbones.configured import read_configured
from solo.backbones.spec import MASK_TOKEN
from solo.batch import Batch
from solo.config.auto import SMALL_SIDE
from solo.errors import ConfigError
from solo.losses import DINOLoss, IBOTPatchLoss
from solo.methods.self_distillation import SelfDistillation
from solo.nn import masks
from solo.nn.tokens import Tokens, grid_side


class MaskedDINO(SelfDistillation):
    def build_heads(self, cfg: Any, separate: bool, sinkhorn: bool) -> None:
        vit: Any = self.backbone
        if cfg.min_mask_ratio > cfg.max_mask_ratio:
            raise ConfigError("method_kwargs.min_mask_ratio must not be above max_mask_ratio.")
        stored = read_configured(self.cfg).weights if self.cfg.backbone.weights else {}
        token = stored.get(MASK_TOKEN, torch.zeros(vit.embed_dim)).flatten().float().clone()
        self.mask_token = nn.Parameter(token, vit.patch_embed.proj.weight.requires_grad)
        # Without BatchNorm, a short run's head gives all small images nearly the same targets.
        small = self.spec.input_size <= SMALL_SIDE
        use_bn = small if cfg.use_bn_in_head == "auto" else cfg.use_bn_in_head
        self.add_head("head", vit.embed_dim, use_bn)
        if separate or use_bn:  # the hidden patches' rows are padded, and would spoil a statistic
            self.add_head("patch_head", vit.embed_dim)
        how = {"student_temp": cfg.student_temperature, "center_momentum": cfg.center_momentum}
        how |= {"defer_center": True, "sinkhorn": sinkhorn}
        self.dino_loss_func = DINOLoss(cfg.num_prototypes, **how)
        self.patch_loss_func = IBOTPatchLoss(cfg.num_prototypes, **how)
        self.clip_each_gradient(cfg.clip_grad)

    def match_teacher(
        self, batch: Batch, temperature: float, patch_temperature: float
    ) -> tuple[list[Tokens], Tensor, Tensor]:
        """(the student's masked global views, the class token's loss, the patches' loss)."""
        large, heads = batch.global_views, dict(self.named_children())
        hidden = self.draw_masks(large)
        shown = list(masks.sent(hidden, large[0]).chunk(len(large)))
        student = self.encode(large, masks=shown, tokens=True, mask_token=self.mask_token)
        teacher = self.encode(large, net=self.momentum_backbone, tokens=True)

        feats = [view.pooled for view in student] + self.encode(batch.views[len(large) :])
        targets = self.momentum_head(torch.cat([view.pooled for view in teacher]))
        self.dino_loss_func.num_large_crops = len(large)
        class_loss = self.dino_loss_func(self.head(torch.cat(feats)), targets, temperature)

        places, weights = (masks.sent(array, large[0]) for array in masks.listed(hidden))
        name = "patch_head" if "patch_head" in heads else "head"
        logits = (
            heads[head](torch.cat([view.patches for view in views]).flatten(0, 1)[places])
            for head, views in ((name, student), (f"momentum_{name}", teacher))
        )
        patch_loss = self.patch_loss_func(*logits, weights, len(hidden), patch_temperature)
        return student, class_loss, patch_loss

    def draw_masks(self, views: list[Tensor]) -> np.ndarray:
        """(V·B, L) booleans, one view after another."""
        cfg, (places, _) = self.options, self.places_in_batch(len(views[0]))
        parents = (rng.key(self.cfg.seed, "masks", self.step, v) for v in range(len(views)))
        keys = np.concatenate([rng.split(parent, places) for parent in parents])
        ratios = cfg.min_mask_ratio, cfg.max_mask_ratio
        return masks.blockwise(
            keys, grid_side(self.backbone, views[0]), cfg.mask_probability, *ratios
        )
