"""What differs between the kinds of target."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from solo import distributed
from solo.backbones.spec import Weights
from solo.batch import Batch, Output
from solo.config.blocks.views import Shape, as_shape
from solo.config.schema import ResolvedConfig, ResolvedView
from solo.data.augment.views import Augmented
from solo.data.mixture import Mixture
from solo.data.sources.base import Source
from solo.inference.predictor import Outputs
from solo.methods import BaseMethod

# In `batch.extras`. The batch's items over which the loss is a mean, such as its labelled pixels;
# and those in all of this rank's batches of the step.
COUNT = "solo/count"
STEP_COUNT = "solo/step_count"


class Objective(ABC):
    """A head, the targets that the loader makes for it, its loss and its answers.

    It holds no parameter. The model keeps the head as `model.head`.
    """

    def __init__(self, cfg: ResolvedConfig, options: Any) -> None:
        self.cfg = cfg
        self.options = options
        self.outputs = cfg.data.num_classes or 0
        self.shape: Shape = as_shape(cfg.augmentations[0].crop_size)

    @abstractmethod
    def new_head(self, model: BaseMethod) -> nn.Module: ...

    @abstractmethod
    def describe(self) -> str:
        """The task and its head, in a line."""

    def study(self, train: Source) -> None:  # noqa: B027
        """Learn what the loss needs to know of all training targets. Each rank does so."""

    def mixture(self, train: Source) -> Mixture | None:
        """How often each image is drawn, unless that is once in an epoch."""
        return None

    @abstractmethod
    def view_set(self, views: list[ResolvedView], train: Source) -> Augmented: ...

    @abstractmethod
    def blank_targets(self, batch_size: int) -> dict[str, Tensor]:
        """Of the shapes that `view_set` makes."""

    @abstractmethod
    def loss(self, model: Any, batch: Batch) -> Output: ...

    @abstractmethod
    def answers(self, model: Any, batch: Batch) -> Iterator[Any]:
        """For each image of a validation batch, what `Scorer.outcome` takes."""

    @abstractmethod
    def predictor(
        self, head: Weights, train: Source, names: list[str], findings: dict[str, Any]
    ) -> tuple[Weights, Outputs]:
        """What to store of the trained `head`. `findings` are those of the last validation."""

    def share_of_mean(self, total: Tensor, batch: Batch) -> Tensor:
        """This batch's term of a mean over the items of all ranks and all accumulation steps."""
        count = batch.extras.get(STEP_COUNT, batch.extras[COUNT])
        return self.cfg.accumulate_grad_batches * distributed.share_of_mean(total, count)
