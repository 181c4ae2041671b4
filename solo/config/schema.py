"""Every key of a config, with its type and its default. docs/config.md explains them."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from solo.config.fields import (
    AUTO,
    Auto,
    Count,
    NonNegative,
    Options,
    PathText,
    Positive,
    PositiveInt,
    Probability,
    Range,
    Share,
)

LINEAR = "linear"  # the `method` of a linear evaluation
DEFAULT_EPOCHS, PRECOMPUTED_EPOCHS = 100, 20
MAX_PIXELS = 150_000_000

Precision = Literal["32-true", "64-true", "bf16-mixed", "16-mixed"]
Dataset = Literal["custom", "sample", "cifar10", "cifar100", "stl10", "imagenet100", "imagenet"]
Strategy = Literal[
    "auto",
    "ddp",
    "ddp_spawn",
    "ddp_fork",
    "ddp_notebook",
    "ddp_find_unused_parameters_true",
    "ddp_find_unused_parameters_false",
    "fsdp",
]


@dataclass(slots=True)
class Backbone:
    name: str = AUTO
    kwargs: Options = field(default_factory=Options)
    stem: Literal["auto", "standard", "cifar", "cifar_padded"] = AUTO
    weights: PathText | None = None
    frozen_share: Probability | Auto = AUTO
    train_last_blocks: PositiveInt | None = None
    grad_checkpointing: bool = False


@dataclass(slots=True)
class Momentum:
    base_tau: Probability | Auto = AUTO
    final_tau: Probability = 1.0


@dataclass(slots=True)
class Data:
    dataset: Dataset = "custom"
    train_path: PathText | list[PathText] | None = None
    val_path: PathText | list[PathText] | None = None
    val_fraction: Annotated[float, Range(0, 0.9)] = 0.0
    format: Literal["image_folder", "dali", "h5"] = "image_folder"
    no_labels: bool = False
    fraction: Share | None = None
    num_classes: Count | None = None
    channels: PositiveInt | Auto = AUTO
    mean: list[float] | Auto = AUTO
    std: list[Positive] | Auto = AUTO
    max_pixels: PositiveInt = MAX_PIXELS
    max_skipped: Probability = 0.1
    executor: Literal["auto", "workers", "device"] = AUTO
    num_workers: Count | Auto = AUTO
    worker_start_method: Literal["auto", "fork", "spawn", "forkserver"] = AUTO


@dataclass(slots=True)
class ResizedCrop:
    enabled: bool = True
    crop_min_scale: Share | Auto = 0.08
    crop_max_scale: Share = 1.0


@dataclass(slots=True)
class ColorJitter:
    prob: Probability = 0.0
    brightness: NonNegative = 0.4
    contrast: NonNegative = 0.4
    saturation: NonNegative = 0.2
    hue: Annotated[float, Range(0, 0.5)] = 0.1


@dataclass(slots=True)
class Blur:
    prob: Probability = 0.0
    min_sigma: Positive = 0.1
    max_sigma: Positive | Auto = 2.0


@dataclass(slots=True)
class Chance:
    prob: Probability = 0.0


@dataclass(slots=True)
class View:
    """One entry of `augmentations`. The operations run in this order."""

    rrc: ResizedCrop = field(default_factory=ResizedCrop)
    color_jitter: ColorJitter = field(default_factory=ColorJitter)
    grayscale: Chance = field(default_factory=Chance)
    gaussian_blur: Blur = field(default_factory=Blur)
    solarization: Chance = field(default_factory=Chance)
    equalization: Chance = field(default_factory=Chance)
    horizontal_flip: Chance = field(default_factory=Chance)
    vertical_flip: Chance = field(default_factory=Chance)
    rotate90: Chance = field(default_factory=Chance)
    rand_augment: str | None = None
    crop_size: PositiveInt | Auto = AUTO
    relative_size: Share = 1.0
    num_crops: Count | Auto = 1

    @property
    def count(self) -> int:
        """`num_crops`, where `auto` is six until the images turn out to be small."""
        return 6 if self.num_crops == AUTO else int(self.num_crops)


@dataclass(slots=True)
class Optimizer:
    name: Literal["adamw", "adam", "lars", "sgd"] = "adamw"
    global_batch_size: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    micro_batch_size: PositiveInt | None = None
    lr: NonNegative | Auto = AUTO
    lr_grid: list[Positive] | Auto | None = AUTO
    lr_scaling: Literal["linear", "sqrt", "none"] = "linear"
    classifier_lr: NonNegative | Auto = AUTO
    scale_classifier_lr: bool = False
    weight_decay: NonNegative | Auto = AUTO
    final_weight_decay: NonNegative | None = None
    layer_decay: Probability | None = None
    exclude_bias_n_norm_wd: bool | Auto = AUTO
    kwargs: Options = field(default_factory=Options)


@dataclass(slots=True)
class AdamOptions:
    betas: list[Annotated[float, Range(0, 0.999999)]] = field(default_factory=lambda: [0.9, 0.999])
    eps: Positive = 1e-8
    amsgrad: bool = False


@dataclass(slots=True)
class SGDOptions:
    momentum: Probability = 0.9
    dampening: Probability = 0.0
    nesterov: bool = False


@dataclass(slots=True)
class LARSOptions(SGDOptions):
    eta: Positive = 1e-3
    eps: NonNegative = 1e-8
    clip_lr: bool = False
    exclude_bias_n_norm: bool = False


OPTIMIZER_OPTIONS: dict[str, type] = {
    "adamw": AdamOptions,
    "adam": AdamOptions,
    "sgd": SGDOptions,
    "lars": LARSOptions,
}


@dataclass(slots=True)
class Scheduler:
    name: Literal["warmup_cosine", "step", "exponential", "reduce", "none"] = "warmup_cosine"
    warmup_epochs: NonNegative | Auto = AUTO
    warmup_start_lr: NonNegative = 3e-5
    min_lr: NonNegative = 0.0
    lr_decay_steps: list[NonNegative] | None = None
    gamma: Share | Auto = AUTO
    interval: Literal["step", "epoch"] = "step"


@dataclass(slots=True)
class Checkpoint:
    enabled: bool = True
    dir: PathText = "trained_models"
    frequency: PositiveInt = 1
    every_n_steps: PositiveInt | None = None
    keep_prev: bool = False


@dataclass(slots=True)
class AutoResume:
    enabled: bool = True


@dataclass(slots=True)
class KNN:
    enabled: bool = False
    k: PositiveInt = 20
    temperature: Positive = 0.07
    distance_func: Literal["cosine", "euclidean"] = "cosine"


@dataclass(slots=True)
class Wandb:
    enabled: bool = False
    project: str = "solo"
    entity: str | None = None
    group: str | None = None
    offline: bool = False


@dataclass(slots=True)
class TensorBoard:
    enabled: bool = False


@dataclass(slots=True)
class Report:
    enabled: bool = True


@dataclass(slots=True)
class Performance:
    disable_channel_last: bool = False


@dataclass(slots=True)
class Config:
    """An experiment, and how to launch it."""

    name: str | None = None
    method: str = "simclr"
    imports: list[str] = field(default_factory=list)
    backbone: Backbone = field(default_factory=Backbone)
    method_kwargs: Options = field(default_factory=Options)
    momentum: Momentum | None = None
    data: Data = field(default_factory=Data)
    augmentations: list[View] = field(default_factory=list)
    optimizer: Optimizer = field(default_factory=Optimizer)
    scheduler: Scheduler = field(default_factory=Scheduler)
    knn_eval: KNN = field(default_factory=KNN)
    seed: int = 5
    max_epochs: PositiveInt | None = None
    max_steps: PositiveInt | None = None
    accumulate_grad_batches: PositiveInt = 1
    gradient_clip_val: NonNegative | None = None
    gradient_clip_algorithm: Literal["norm", "value"] = "norm"
    sync_batchnorm: bool = True
    precision: Precision | Auto = AUTO

    pretrain_method: str | None = None
    finetune: bool = False
    precompute: bool = False
    label_smoothing: Probability = 0.0
    mixup: NonNegative = 0.0
    cutmix: NonNegative = 0.0
    auto_augment: bool = False

    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = AUTO
    devices: PositiveInt | list[Count] | Auto = AUTO
    num_nodes: PositiveInt = 1
    strategy: Strategy = AUTO
    distributed_timeout: Positive = 1800.0
    deterministic: bool = False
    compile: bool | Auto = AUTO
    performance: Performance = field(default_factory=Performance)

    run_dir: PathText | None = None
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    auto_resume: AutoResume = field(default_factory=AutoResume)
    wandb: Wandb = field(default_factory=Wandb)
    tensorboard: TensorBoard = field(default_factory=TensorBoard)
    report: Report = field(default_factory=Report)
    log_every_n_steps: PositiveInt = 10
    check_val_every_n_epoch: Count = 1
    val_check_interval: PositiveInt | None = None
    enable_progress_bar: bool = True

    # Key -> (text as written, value) for `${...}` texts. What solo stores holds the former,
    # because the value may be a secret from the environment.
    _templates: dict[str, tuple[str, str]] = field(default_factory=dict, repr=False, compare=False)

    @property
    def num_views(self) -> int:
        return sum(view.count for view in self.augmentations)

    @property
    def num_global_views(self) -> int:
        """The leading views that are as large as the first. An `auto` size is taken to be."""
        count, first = 0, self.augmentations[0].crop_size if self.augmentations else AUTO
        for view in self.augmentations:
            if AUTO not in (first, view.crop_size) and view.crop_size != first:
                break
            count += view.count
        return count
