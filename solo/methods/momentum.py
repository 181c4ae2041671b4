"""The base of methods with an EMA teacher."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from solo.config.registry import Needs
from solo.methods.base import BaseMethod
from solo.nn import per_view


class BaseMomentumMethod(BaseMethod):
    """Has a `momentum_backbone`, and a `momentum_projector` if the method builds a `projector`."""

    needs = Needs(teacher=True)
    momentum_backbone: nn.Module
    momentum_projector: nn.Module

    def _build_all(self) -> None:
        super()._build_all()
        for name in ("backbone", "projector"):
            if hasattr(self, name) and not hasattr(self, f"momentum_{name}"):
                self.add_module(f"momentum_{name}", self.add_teacher(getattr(self, name)))

    def teacher_projections(self, views: Sequence[Tensor]) -> list[Tensor]:
        return per_view(self.momentum_projector, self.encode(views, net=self.momentum_backbone))

    def momentum_project(self, feats: Tensor) -> dict[str, Any]:
        if not hasattr(self, "momentum_projector"):
            return {}
        z = self.momentum_projector(feats)
        return {"z": F.normalize(z, dim=1) if hasattr(self, "queue") else z}

    @torch.no_grad()
    def momentum_forward(self, images: Tensor) -> dict[str, Tensor]:
        """`forward`, by the teacher."""
        [feats] = self.encode([images], net=self.momentum_backbone)
        return {"feats": feats} | self.momentum_project(feats)
