"""The `data` block: the images, and how they are loaded."""

from dataclasses import dataclass
from typing import Annotated, Generic, Literal

from solo.config.blocks.auto import AUTO_DEFAULT, A
from solo.config.fields import (
    AUTO,
    MAX_SIZE,
    Auto,
    PathText,
    Positive,
    PositiveInt,
    Probability,
    Range,
    Repeats,
    Share,
    SmallCount,
)
from solo.config.freezing import Block

MAX_PIXELS = 150_000_000
Dataset = Literal["custom", "sample", "cifar10", "cifar100", "stl10", "imagenet100", "imagenet"]


@dataclass(slots=True)
class Data(Block, Generic[A]):
    # A [known dataset](data.md#sources), or `custom` for your own images.
    dataset: Dataset = "custom"
    # The training images: one or more [folders, lists, archives or patterns](data.md#sources).
    train_path: PathText | list[PathText] | None = None
    # The validation images, in any form that `train_path` takes.
    val_path: PathText | list[PathText] | None = None
    # Hold out this fraction of each class for validation, in place of `val_path`.
    val_fraction: Annotated[float, Range(0, 0.9)] = 0.0
    # Accepted for solo-learn's configs. It has no effect, because the path tells the format.
    format: Literal["image_folder", "dali", "h5"] = "image_folder"
    # Treat the images as unlabelled, even if they are in class folders.
    no_labels: bool = False
    # Train on this fraction of each class, as in a 1% or 10% semi-supervised evaluation.
    fraction: Share | None = None
    # The number of classes. It is counted from the data; give it to build a method without data.
    num_classes: Annotated[int, Range(0, MAX_SIZE)] | None = None
    # The number of image channels, such as 1 for grayscale or 3 for RGB.
    channels: Repeats | A = AUTO_DEFAULT
    # The mean of each channel for input normalisation, with pixel values from 0 to 1.
    mean: list[float] | A = AUTO_DEFAULT
    # The standard deviation of each channel for input normalisation.
    std: list[Positive] | A = AUTO_DEFAULT
    # Images with more pixels than this are skipped.
    max_pixels: PositiveInt = MAX_PIXELS
    # The run stops if more than this fraction of the images cannot be read.
    max_skipped: Probability = 0.1
    # [Where augmentation runs](data.md#executors): in the data loader's workers, or on the GPU.
    executor: Literal["workers", "device"] | A = AUTO_DEFAULT
    # The number of data loader workers for each GPU or training process.
    num_workers: SmallCount | Auto = AUTO
    # How multiprocessing starts the data loader's workers.
    worker_start_method: Literal["auto", "fork", "spawn", "forkserver"] = AUTO
