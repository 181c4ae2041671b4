"""Classes, several labels and numbers: a linear head on the backbone's features."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from solo.backbones.spec import Weights
from solo.batch import Batch, Output
from solo.config.schema import ResolvedView
from solo.data.augment.supervised import Supervised
from solo.data.augment.views import Augmented
from solo.data.sources.base import Source
from solo.data.sources.targets import MultiLabels, Numbers
from solo.eval.balance import class_weights, is_uneven
from solo.inference.predictor import Outputs
from solo.methods import BaseMethod
from solo.nn.precision import widened
from solo.tasks.finetuning.objective import Objective

_VALUES = "solo/values"


@dataclass(frozen=True, eq=False)
class _WithValues(Supervised):
    """Gives each image's row of `values`."""

    values: np.ndarray | None = None
    of_centre: bool = False  # under `data.fit=center`, the crops keep their aspect ratio

    def rows(self, *arguments: Any) -> np.ndarray:
        return (Augmented if self.of_centre else Supervised).rows(self, *arguments)

    def targets(self, shown: np.ndarray, rows: np.ndarray) -> dict[str, np.ndarray]:
        assert self.values is not None
        return {_VALUES: self.values[shown]}


class _WholeImage(Objective):
    values: np.ndarray  # a row for each training image, which `losses` gets

    def new_head(self, model: BaseMethod) -> nn.Module:
        """It starts at zero, so that its first gradients do not scatter the pretrained features."""
        head = nn.Linear(model.features_dim, self.outputs)
        for param in head.parameters():
            nn.init.zeros_(param)
        return head

    def describe(self) -> str:
        return f"{self.cfg.task}, with a linear head"

    def view_set(self, views: list[ResolvedView], train: Source) -> Augmented:
        of_centre = self.cfg.data.fit == "center"
        return _WithValues(views, self.cfg.seed, values=self.values, of_centre=of_centre)

    def blank_targets(self, batch_size: int) -> dict[str, Tensor]:
        return {_VALUES: torch.zeros(batch_size, self.outputs)}

    def loss(self, model: Any, batch: Batch) -> Output:
        feats = model.encode(batch.views)
        outputs = widened(model.head(feats[0]))
        values = batch.extras[_VALUES].to(outputs.dtype)
        return Output(self.losses(outputs, values, batch.targets).mean(), feats)

    def losses(self, outputs: Tensor, values: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError

    def answers(self, model: Any, batch: Batch) -> Iterator[np.ndarray]:
        return iter(widened(model.head(model.encode(batch.views)[0])).cpu().numpy())

    def predictor(
        self, head: Weights, train: Source, names: list[str], findings: dict[str, Any]
    ) -> tuple[Weights, Outputs]:
        task: Any = self.cfg.task
        return head, Outputs(task, names, fit=self.cfg.data.fit, resizer="pillow")


class Classes(_WholeImage):
    """Its values are the images' weights, under which uneven classes count alike."""

    def study(self, train: Source) -> None:
        counts = np.bincount(train.labels, minlength=self.outputs)
        balances = self.options.balance_classes and is_uneven(counts)
        weights = class_weights(counts) if balances else np.ones(self.outputs)
        self.values = weights[train.labels, None]

    def losses(self, outputs: Tensor, values: Tensor, labels: Tensor) -> Tensor:
        smoothing = self.cfg.label_smoothing
        losses = F.cross_entropy(outputs, labels, reduction="none", label_smoothing=smoothing)
        return losses * values[:, 0]


class SeveralLabels(_WholeImage):
    def study(self, train: Source) -> None:
        self.values = cast(MultiLabels, train.targets).values

    def losses(self, outputs: Tensor, values: Tensor, labels: Tensor) -> Tensor:
        """A label that is unknown for an image counts for nothing."""
        losses = F.binary_cross_entropy_with_logits(outputs, values.clamp(min=0), reduction="none")
        return losses * (values >= 0)


class Regression(_WholeImage):
    """The head learns standardised numbers, so that each counts alike whatever its unit."""

    def study(self, train: Source) -> None:
        numbers = cast(Numbers, train.targets).values.astype(np.float64)
        self.mean = numbers.mean(0)
        self.spread = numbers.std(0)
        self.values = (numbers - self.mean) / np.where(self.spread > 0, self.spread, 1)

    def losses(self, outputs: Tensor, values: Tensor, labels: Tensor) -> Tensor:
        return (outputs - values).square()

    def answers(self, model: Any, batch: Batch) -> Iterator[np.ndarray]:
        return (row * self.spread + self.mean for row in super().answers(model, batch))

    def predictor(
        self, head: Weights, train: Source, names: list[str], findings: dict[str, Any]
    ) -> tuple[Weights, Outputs]:
        self.study(train)
        mean, spread = torch.from_numpy(self.mean), torch.from_numpy(self.spread)
        head = {"weight": head["weight"] * spread[:, None], "bias": head["bias"] * spread + mean}
        return super().predictor(head, train, names, findings)
