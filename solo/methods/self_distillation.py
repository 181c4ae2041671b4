"""What DINO, iBOT and DINOv2 share: heads that end in prototypes, and a teacher's temperature."""

from torch import Tensor

from solo import schedules
from solo.config.auto import SMALL_SIDE
from solo.methods.momentum import BaseMomentumMethod
from solo.nn import DINOHead


class SelfDistillation(BaseMomentumMethod):
    head: DINOHead
    momentum_head: DINOHead

    def add_head(self, name: str, width: int, use_bn: bool = False) -> None:
        """Creates `NAME` and `momentum_NAME`, for features of that `width`."""
        cfg, small = self.options, self.spec.input_size <= SMALL_SIDE
        layers = (2 if small else 3) if cfg.num_layers == "auto" else cfg.num_layers
        widths = cfg.proj_hidden_dim, cfg.proj_output_dim
        head = DINOHead(width, cfg.num_prototypes, use_bn, cfg.norm_last_layer, layers, *widths)
        self.add_module(name, head)
        self.add_module(f"momentum_{name}", self.add_teacher(head))
        self.freeze(head.last_layer, *schedules.span(cfg.freeze_last_layer, auto=(1, 0.01)))

    def teacher_temperature(self, end: float) -> float:
        cfg = self.options
        span = schedules.span(cfg.warmup_teacher_temperature_epochs, auto=(30, 0.3))
        start, steps = cfg.warmup_teacher_temperature, self.steps_in(*span)
        return schedules.linear(start, end, self.step, steps)

    def project(self, feats: Tensor) -> dict[str, Tensor]:
        return {"z": self.head(feats)}

    def momentum_project(self, feats: Tensor) -> dict[str, Tensor]:
        return {"z": self.momentum_head(feats)}
