"""Classes, several labels and numbers: a linear head on the backbone's features."""

from abc import abstractmethod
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
from solo.data.mixture import Mixture
from solo.data.sources.base import Source
from solo.data.sources.targets import MultiLabels, Numbers
from solo.errors import ConfigError
from solo.eval.balance import is_uneven
from solo.inference.predictor import Outputs
from solo.methods import BaseMethod
from solo.nn.precision import widened
from solo.tasks.finetuning.objective import Objective
from solo.tasks.finetuning.rare_classes import RunningLoss, logit_shifts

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
    def new_head(self, model: BaseMethod) -> nn.Module:
        """It starts at zero, so that its first gradients do not scatter the pretrained features."""
        head = nn.Linear(model.features_dim, self.outputs)
        for param in head.parameters():
            nn.init.zeros_(param)
        return head

    def describe(self) -> str:
        return f"{self.cfg.task}, with a linear head"

    def loss(self, model: Any, batch: Batch) -> Output:
        feats = model.encode(batch.views)
        return Output(self.losses(model.head, feats[0], batch).mean(), feats)

    @abstractmethod
    def losses(self, head: Any, feats: Tensor, batch: Batch) -> Tensor: ...

    def answers(self, model: Any, batch: Batch) -> Iterator[np.ndarray]:
        return iter(widened(model.head(model.encode(batch.views)[0])).cpu().numpy())

    def predictor(
        self, head: Weights, train: Source, names: list[str], findings: dict[str, Any]
    ) -> tuple[Weights, Outputs]:
        task: Any = self.cfg.task
        return head, Outputs(task, names, fit=self.cfg.data.fit, resizer="pillow")


class Classes(_WholeImage):
    counts: np.ndarray | None = None  # of each class's training images, if they are to be balanced

    def new_head(self, model: BaseMethod) -> nn.Module:
        head = super().new_head(model)
        head.running_loss = RunningLoss(self.outputs)
        return head

    def study(self, train: Source) -> None:
        counts = np.bincount(train.labels, minlength=self.outputs)
        self.counts = counts if self.options.balance_classes and is_uneven(counts) else None

    def mixture(self, train: Source) -> Mixture | None:
        """With weights in the loss instead, most small batches would hold no rare class."""
        if self.counts is None:
            return None
        if self.cfg.data.shuffle_window:
            raise ConfigError(
                "The classes are uneven, so each is drawn equally often, which data.shuffle_window "
                "cannot do. Leave it out, or set method_kwargs.balance_classes=false."
            )
        return Mixture.of_classes(train.labels)

    def view_set(self, views: list[ResolvedView], train: Source) -> Augmented:
        return (Augmented if self.cfg.data.fit == "center" else Supervised)(views, self.cfg.seed)

    def blank_targets(self, batch_size: int) -> dict[str, Tensor]:
        return {}

    def losses(self, head: Any, feats: Tensor, batch: Batch) -> Tensor:
        logits = widened(head(feats))
        if self.counts is not None:
            head.running_loss.add(F.cross_entropy(logits, batch.targets, reduction="none"))
        smoothing = self.cfg.label_smoothing
        return F.cross_entropy(logits, batch.targets, reduction="none", label_smoothing=smoothing)

    def answers(self, model: Any, batch: Batch) -> Iterator[np.ndarray]:
        shifts = self._shifts(model.head.running_loss.value)
        return (row + shifts for row in super().answers(model, batch))

    def predictor(
        self, head: Weights, train: Source, names: list[str], findings: dict[str, Any]
    ) -> tuple[Weights, Outputs]:
        self.study(train)
        shifts = torch.from_numpy(self._shifts(head["running_loss.value"]))
        head = {"weight": head["weight"], "bias": head["bias"] + shifts}
        return super().predictor(head, train, names, findings)

    def _shifts(self, running_loss: Tensor) -> np.ndarray:
        if self.counts is None:
            return np.zeros(self.outputs)
        return logit_shifts(self.counts, float(running_loss))


class _Values(_WholeImage):
    values: np.ndarray  # a row for each training image, from `study`

    def view_set(self, views: list[ResolvedView], train: Source) -> Augmented:
        of_centre = self.cfg.data.fit == "center"
        return _WithValues(views, self.cfg.seed, values=self.values, of_centre=of_centre)

    def blank_targets(self, batch_size: int) -> dict[str, Tensor]:
        return {_VALUES: torch.zeros(batch_size, self.outputs)}


class SeveralLabels(_Values):
    def study(self, train: Source) -> None:
        self.values = cast(MultiLabels, train.targets).values

    def losses(self, head: Any, feats: Tensor, batch: Batch) -> Tensor:
        """A label that is unknown for an image counts for nothing."""
        outputs = widened(head(feats))
        values = batch.extras[_VALUES].to(outputs.dtype)
        losses = F.binary_cross_entropy_with_logits(outputs, values.clamp(min=0), reduction="none")
        return losses * (values >= 0)


class Regression(_Values):
    """The head learns standardised numbers, so that each counts alike whatever its unit."""

    def study(self, train: Source) -> None:
        numbers = cast(Numbers, train.targets).values.astype(np.float64)
        self.mean = numbers.mean(0)
        self.spread = numbers.std(0)
        self.values = (numbers - self.mean) / np.where(self.spread > 0, self.spread, 1)

    def losses(self, head: Any, feats: Tensor, batch: Batch) -> Tensor:
        outputs = widened(head(feats))
        return (outputs - batch.extras[_VALUES].to(outputs.dtype)).square()

    def answers(self, model: Any, batch: Batch) -> Iterator[np.ndarray]:
        return (row * self.spread + self.mean for row in super().answers(model, batch))

    def predictor(
        self, head: Weights, train: Source, names: list[str], findings: dict[str, Any]
    ) -> tuple[Weights, Outputs]:
        self.study(train)
        mean, spread = torch.from_numpy(self.mean), torch.from_numpy(self.spread)
        head = {"weight": head["weight"] * spread[:, None], "bias": head["bias"] * spread + mean}
        return super().predictor(head, train, names, findings)
