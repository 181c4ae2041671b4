"""What masks and boxes share: a head on a pyramid of the backbone's maps."""

from abc import abstractmethod
from typing import Any

from torch import Tensor, nn

from solo.backbones.levels import find_levels
from solo.config.fields import AUTO
from solo.inference.dense import DenseSpec, new_head
from solo.methods import BaseMethod
from solo.tasks.finetuning.objective import Objective

_WIDE = 512  # features, above which a backbone gets the head of the papers


class Dense(Objective):
    strides: tuple[int, ...]
    narrow_channels: int  # for `method_kwargs.channels: auto`. A wide backbone gets twice as many.
    spec: DenseSpec

    def new_head(self, model: BaseMethod) -> nn.Module:
        levels = find_levels(model.backbone, len(model.spec.mean), self.shape, self.strides)
        model._encoders.reads_layers = True
        factor = 2 if model.features_dim > _WIDE else 1
        asked = self.options.channels
        channels = self.narrow_channels * factor if asked == AUTO else asked
        self.spec = self.new_spec([level.layer for level in levels], channels, factor)
        task: Any = self.cfg.task
        return new_head(task, self.spec, levels, self.shape, self.outputs)

    @abstractmethod
    def new_spec(self, layers: list[int], channels: int, factor: int) -> DenseSpec: ...

    def run(self, model: Any, images: Tensor) -> tuple[Any, Tensor]:
        """The head's output, and the backbone's pooled features."""
        [levels] = model.encode([images], tokens=True, layers=self.spec.layers)
        return model.head([tokens.patches for tokens in levels]), levels[-1].pooled
