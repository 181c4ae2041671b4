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
LabelType = Literal["auto", "classes", "multilabel", "numbers", "none"]
EmptyLabels = Literal["auto", "absent", "unknown"]
DecimalMark = Literal["auto", "point", "comma"]
BoxFormat = Literal["auto", "xyxy", "xywh", "cxcywh"]


@dataclass(slots=True)
class Data(Block, Generic[A]):
    # A [known dataset](data.md#sources), or `custom` for your own images.
    dataset: Dataset = "custom"
    # The training images: one or more [folders, lists, archives or patterns](data.md#sources).
    train_path: PathText | list[PathText] | None = None
    # [How often each of several `train_path`s is drawn](data.md#mixing-sources): relative shares of
    # the draws, one for each path, whatever its size. By default, all images count alike.
    weights: list[Positive] | None = None
    # The validation images, in any form that `train_path` takes.
    val_path: PathText | list[PathText] | None = None
    # Hold out this fraction of each class for validation, in place of `val_path`.
    val_fraction: Annotated[float, Range(0, 0.9)] = 0.0
    # The folder in which the relative paths of a [table](data.md#tables) start.
    root: PathText | None = None
    # The column of a table that holds the images' paths or ids.
    path_column: str | None = None
    # The column of a table that holds the labels, or a list of several such columns.
    label_column: str | list[str] | None = None
    # [Columns of a table that reach a method](data.md#extra-columns) as `batch.extras[NAME]`:
    # a name, a list, or names with commas. Of a torch Dataset's keys, all do by default.
    extra_columns: str | list[str] | None = None
    # [What the labels are](data.md#targets-that-are-not-classes). `auto` tells from their values.
    label_type: LabelType = "auto"
    # The cells that [mark a missing label](data.md#missing-labels), such as `NA,-1`; or `empty`.
    missing_labels: str | list[str] | None = None
    # What an empty cell among [several labels](data.md#targets-that-are-not-classes) means, or an
    # image without [a mask](masks.md#images-without-a-mask) or [boxes](boxes.md#empty-images).
    empty_labels: EmptyLabels = "auto"
    # What stands between the labels in a cell such as `cat;dog`.
    label_separator: str | None = None
    # The decimal mark of a table's numbers: with `comma`, 12,500 is twelve and a half.
    decimal_mark: DecimalMark = "auto"
    # Images with the same value in this column (a patient, a video) stay on one side of a split.
    # `none` says that a column such as `patient` [is no group](data.md#splits).
    group_column: str | None = None
    # The column of a table that names each image's [split](data.md#splits), or `none`.
    split_column: str | None = None
    # [Where an image's mask is](masks.md), such as `masks/{name}.png` or a file of
    # [polygons](masks.md#polygons-as-masks); or `none`.
    masks: str | None = None
    # [Which values or colours of the masks are which class](masks.md#what-a-masks-values-mean),
    # such as `0=road,1=car,255=ignore`.
    mask_values: str | None = None
    # [The annotations of boxes](boxes.md), where they are not found unaided: files, folders or
    # patterns, for the training and the validation images together; or `none`.
    boxes: str | list[str] | None = None
    # [What the four numbers of a box are](boxes.md#tables), where that is in doubt.
    box_format: BoxFormat = "auto"
    # The [split](data.md#splits) of `train_path` to train on, or `all`. The default is `train`.
    split: str | None = None
    # The split to validate on. The default is `val`.
    val_split: str | None = None
    # Accepted for solo-learn's configs. It has no effect, because the path tells the format.
    format: Literal["image_folder", "dali", "h5"] = "image_folder"
    # Treat the images as unlabelled, even if they are in class folders.
    no_labels: bool = False
    # Train on this fraction of each class, as in a 1% or 10% semi-supervised evaluation.
    fraction: Share | None = None
    # The number of classes. It is counted from the data; give it to build a method without data.
    num_classes: Annotated[int, Range(0, MAX_SIZE)] | None = None
    # The number of image channels, such as 1 for grayscale or 3 for RGB. `auto` takes that of the
    # starting weights, or else measures the images.
    channels: Repeats | A = AUTO_DEFAULT
    # The mean of each channel for input normalisation, with pixel values from 0 to 1. `auto` takes
    # that of the starting weights, or else measures the images.
    mean: list[float] | A = AUTO_DEFAULT
    # The standard deviation of each channel for input normalisation. `auto` takes that of the
    # starting weights, or else measures the images.
    std: list[Positive] | A = AUTO_DEFAULT
    # `[low, high]`: the [values that become black and white](images.md#value-ranges) in images with
    # over 8 bits, such as a CT window. With null, they keep the scale of their type.
    value_range: tuple[float, float] | A | None = AUTO_DEFAULT
    # The [value that marks missing pixels](images.md#nodata). `detect` takes it from each file.
    nodata: float | Literal["detect"] | A | None = AUTO_DEFAULT
    # [What the model sees of an image](images.md#long-images) in validation and once it is stored.
    # `auto` is the centre for a known dataset, and otherwise the whole image.
    fit: Literal["center", "whole"] | A = AUTO_DEFAULT
    # Draw each image's views for this many epochs only, and then repeat them. What frozen layers
    # make of them is then [computed once](adapt.md#computing-frozen-layers-once).
    fixed_views: PositiveInt | None = None
    # With `group_column`: the probability that every second view comes from
    # [another image of the group](augmentation.md#views-from-different-images).
    group_views: Probability = 0.0
    # Under a method that learns from labels, such as `supcon`, that image also has the same class.
    same_class_views: bool = True
    # For [data that is larger than the cache](buckets.md#data-larger-than-the-cache): shuffle the
    # shards, and then only within a window of this many images. By default, all are shuffled.
    shuffle_window: PositiveInt | None = None
    # The most gigabytes that the [cache of a bucket's data](buckets.md#the-cache) takes on a node.
    cache_gb: Positive | Auto = AUTO
    # Images with more pixels than this are skipped.
    max_pixels: PositiveInt = MAX_PIXELS
    # The run stops if more than this fraction of the images cannot be read.
    max_skipped: Probability = 0.1
    # [Where augmentation runs](augmentation.md#executors): in the data loader's workers, or on
    # the GPU.
    executor: Literal["workers", "device"] | A = AUTO_DEFAULT
    # The number of data loader workers for each GPU or training process. On a GPU, `auto` is the
    # process's share of the cores less one, from 1 to 16. On a CPU it is 0.
    num_workers: SmallCount | Auto = AUTO
    # How multiprocessing starts the data loader's workers.
    worker_start_method: Literal["auto", "fork", "spawn", "forkserver"] = AUTO
