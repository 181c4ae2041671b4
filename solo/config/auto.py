"""What the `auto` rules of `solo.plan` go by: statistics of the images, and the run's length."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from solo.config.blocks.views import Shape, as_shape
from solo.config.checks import global_batch_size
from solo.config.fields import AUTO
from solo.config.schema import DEFAULT_EPOCHS, Config, Task, View
from solo.errors import ConfigError

LARGE_SIDE = 224
SMALLEST_VIEW = 16
SMALL_SIDE = 64  # up to here, images get the CIFAR stem and milder crops
LONG_ASPECT = 1.5  # an image is long if it is more than this much wider or taller than its view
REFERENCE_BATCH = 256
WARMUP_SHARE = 0.05
UNKNOWN_STEPS = 10**12  # the length of a user's own loop, until it says how long it is

IMAGENET_MEAN = [0.485, 0.456, 0.406]
IMAGENET_STD = [0.229, 0.224, 0.225]


@dataclass(frozen=True)
class TargetStats:
    """What `solo finetune` needs to know of the training images' targets."""

    task: Task
    names: list[str]  # of the classes, labels or numbers
    shape: Shape  # of the median image
    # In the median image's pixels: the side of the smallest class's boxes, or the thickness of the
    # thinnest class's regions.
    object_size: float | None = None
    most_boxes: int = 0  # in one image


@dataclass(frozen=True)
class DatasetStats:
    """What the `auto` rules need to know of a data set."""

    side: int  # the median length of the shorter side
    mean: list[float]
    std: list[float]
    num_classes: int
    num_images: int = 0
    aspects: tuple[float, ...] = ()  # width over height, of the images that were measured
    deep: bool = False  # whether some have over 8 bits
    gaps: bool = False  # whether some have pixels that are nodata
    value_range: list[float] | None = None  # in which deep images look like 8-bit photographs
    only_knn: bool = False  # an unlabelled pool, which kNN on a labelled set validates
    own_views: list[View] | None = None  # those that the caller's `transform` makes
    targets: TargetStats | None = None


PUBLISHED = {
    "sample": DatasetStats(28, [0.286] * 3, [0.353] * 3, 10, 6_000),
    "cifar10": DatasetStats(32, [0.4914, 0.4822, 0.4465], [0.247, 0.2435, 0.2616], 10, 50_000),
    "cifar100": DatasetStats(32, [0.5071, 0.4865, 0.4409], [0.2673, 0.2564, 0.2762], 100, 50_000),
    "stl10": DatasetStats(96, [0.4914, 0.4823, 0.4466], [0.247, 0.243, 0.261], 10, 105_000),
    "imagenet100": DatasetStats(375, IMAGENET_MEAN, IMAGENET_STD, 100, 126_689),
    "imagenet": DatasetStats(375, IMAGENET_MEAN, IMAGENET_STD, 1000, 1_281_167),
}
UNSEEN = DatasetStats(375, IMAGENET_MEAN, IMAGENET_STD, 0)


def patch_size(name: str, kwargs: dict[str, Any]) -> int | None:
    size = kwargs.get("patch_size")
    if isinstance(size, int) and size > 0:
        return size
    named = re.search(r"(?:patch|^torchvision/vit_._)(\d+)", name)
    if named:
        return int(named[1])
    if name.startswith("transformers/Dinov2"):
        return 14
    return 16 if name.startswith(("vit_", "transformers/ViT", "transformers/DINOv3")) else None


def rounded(size: float, multiple: int | None) -> int:
    multiple = multiple or 1
    return max(1, math.floor(size / multiple + 0.5)) * multiple


def view_pixels(views: Iterable[View[Any]]) -> int:
    """The pixels in all views of one image. A size that is `auto` counts as its largest value."""
    total = 0
    for view in views:
        size = round(LARGE_SIDE * view.relative_size) if view.crop_size == AUTO else view.crop_size
        total += view.count * math.prod(as_shape(size))
    return total


def default_executor(cfg: Config, on_gpu: bool) -> Literal["device", "workers"]:
    in_pillow = any(view.rand_augment or view.transform for view in cfg.augmentations)
    return "device" if on_gpu and not in_pillow else "workers"


@dataclass(frozen=True)
class RunLength:
    """The size of a step and the number of steps."""

    global_batch_size: int
    steps_per_epoch: int
    total_steps: int
    accumulation_steps: int = 1

    @property
    def epochs(self) -> int:
        return math.ceil(self.total_steps / self.steps_per_epoch)

    def steps_in(self, epochs: float, share: float) -> float:
        """The number of steps in `epochs`, but at most `share` of the run."""
        return min(epochs * self.steps_per_epoch, share * self.total_steps)


def run_length(cfg: Config, num_images: int, ranks: int) -> RunLength:
    """An epoch leaves out the last, partial batch of its own shuffle."""
    batch = global_batch_size(cfg, ranks)
    if num_images < batch:
        raise ConfigError(
            f"There are {num_images} training images, fewer than one batch of {batch}. Set "
            f"optimizer.global_batch_size to {num_images} or less, or add images."
        )
    per_epoch = limited(num_images // batch, cfg.limit_train_batches)
    epochs = cfg.max_epochs or DEFAULT_EPOCHS
    return RunLength(
        batch, per_epoch, cfg.max_steps or per_epoch * epochs, cfg.accumulate_grad_batches
    )


def limited(count: int, limit: float | None, unit: int = 1) -> int:
    """`count` under a `limit_*_batches`, which is a number of `unit`s or a fraction."""
    if limit is None:
        return count
    wanted = limit * count if isinstance(limit, float) and limit <= 1 else limit * unit
    return min(max(int(wanted), 1), count)


def lr_scaling(cfg: Config, batch: int) -> float:
    """What the base learning rate is multiplied by for this batch size. Nothing else scales it."""
    ratio = batch / REFERENCE_BATCH
    return {"linear": ratio, "sqrt": math.sqrt(ratio), "none": 1.0}[cfg.optimizer.lr_scaling]
