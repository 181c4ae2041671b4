"""What the trainer asks of a kind of training."""

from pathlib import Path
from typing import Any

from solo.batch import NO_LABEL
from solo.config import Config
from solo.config.fields import AUTO
from solo.config.files import Tree
from solo.data.dataset import Dataset, Given, open_dataset
from solo.data.provenance import TrainedOn
from solo.data.sources.targets import Masks
from solo.methods import BaseMethod
from solo.plan import Plan
from solo.train.loop.datamodule import DataModule


class Task:
    """A subclass says which module trains, and overrides what else differs from the usual.

    The module's `defaults` hold the task's views, and any other default that differs.
    """

    smallest_batch = 2

    def module(self, method: str) -> type[BaseMethod]:
        """The LightningModule to train, for a config whose key `method` has this value."""
        raise NotImplementedError

    # While the config is loaded and resolved.

    def borrow(self, tree: Tree) -> Tree:
        """The keys to keep of a config that was written for another task."""
        return tree

    def complete_config(self, cfg: Config) -> None:
        """Fill in the defaults that depend on other keys."""
        if cfg.optimizer.lr_grid == AUTO and not self.searches_learning_rate(cfg):
            cfg.optimizer.lr_grid = None
        if cfg.backbone.frozen_share == AUTO:
            cfg.backbone.frozen_share = 0.0

    def searches_learning_rate(self, cfg: Config) -> bool:
        """Whether `optimizer.lr_grid: auto` trains one head for each of several learning rates."""
        return False

    def check_config(self, cfg: Config) -> None:
        """Raise a ConfigError for keys that do not go together."""

    def fit_batch_size(self, cfg: Config, num_images: int, world_size: int) -> None:
        """Change a batch size that the user has not stated, now that the images are counted."""

    def auto_adam_rate(self, cfg: Config, usual: float) -> float:
        """`optimizer.lr: auto` for Adam at a batch of 256. `usual` suits the backbone."""
        return usual

    def auto_weight_decay(self, cfg: Config, usual: float) -> float:
        """`optimizer.weight_decay: auto`. `usual` suits the optimizer."""
        return usual

    # Before the first step.

    def check_before_launch(self, cfg: Config) -> None:
        """Raise a ConfigError for what a run needs, but a module built by hand does not."""

    def open_dataset(self, cfg: Config, given: Given) -> Dataset:
        return open_dataset(cfg, given)

    def trained_on(self, cfg: Config, dataset: Dataset) -> TrainedOn:
        """The images that shape the backbone in this run, with their labels or without."""
        train = dataset.train
        needs = self.module(cfg.method).needs
        with_labels = (train.labels != NO_LABEL) & needs.labels
        if needs.masks and isinstance(train.targets, Masks):
            with_labels |= train.targets.known
        return TrainedOn.of(train, with_labels)

    def warn(self, plan: Plan) -> None:
        """Log a warning about values that are allowed, but are probably a mistake."""

    def datamodule(self, cfg: Config) -> type[DataModule]:
        return DataModule

    # At the end.

    def validation_details(self, model: Any) -> list[Any]:
        """Plain values about the validation that has just ended, to keep for `summarise`."""
        return []

    def summarise(
        self, folder: Path, dataset: Dataset, metrics: dict[str, float], details: list[Any]
    ) -> tuple[dict[str, Any], list[str]]:
        """Write the task's own files. Returns more entries for summary.json, and lines to print."""
        return {}, []
