"""Every key of a config, with its type and its default. The comments become docs/keys.md.

A config exists in two states. As the user *asked* for it, some keys may hold `"auto"`. Once it is
*resolved*, each of those has a value. Both states use the same dataclasses, and the type variable
`A` tells the type checker which one it is looking at. For `crop_size: PositiveInt | A`:

    Config           A is Auto    crop_size is an int or "auto"
    ResolvedConfig   A is Never   crop_size is an int

The keys that are typed with a plain `Auto` concern launching, not the result, and may stay `auto`.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, Literal, Never

from typing_extensions import TypeVar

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
from solo.config.freezing import Block, read_only

A = TypeVar("A", default=Auto, covariant=True)
_AUTO: Any = AUTO  # as the default of a key whose type has `A` in it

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
class Backbone(Block, Generic[A]):
    # Any timm name, solo-learn's (`vit_small`, `swin_tiny`, ...) or `small_cnn`. `auto` is the
    # weights' or `resnet18`.
    name: str = AUTO
    # For its constructor, as in `{drop_path_rate: 0.1}`
    kwargs: Options = field(default_factory=Options)
    # For ResNets. `cifar` is 3×3 without pooling, and `cifar_padded` is solo-learn's.
    stem: Literal["standard", "cifar", "cifar_padded"] | A = _AUTO
    weights: PathText | None = None  # A [MODEL](weights.md) to start from
    frozen_share: Probability | A = _AUTO  # The share of the run in which only the heads train
    train_last_blocks: PositiveInt | None = None  # Keep all before these blocks fixed
    grad_checkpointing: bool = False  # [Saves memory](distributed.md#when-memory-is-short)


@dataclass(slots=True)
class Momentum(Block, Generic[A]):
    base_tau: Probability | A = _AUTO  # The teacher's momentum at the start
    final_tau: Probability = 1.0  # At the end, reached on a cosine


@dataclass(slots=True)
class Data(Block, Generic[A]):
    dataset: Dataset = "custom"  # See [Sources](data.md#sources)
    train_path: PathText | list[PathText] | None = None  # Folders, lists, archives or patterns
    val_path: PathText | list[PathText] | None = None  # The same, for validation
    val_fraction: Annotated[float, Range(0, 0.9)] = 0.0  # Hold out this share of each class
    format: Literal["image_folder", "dali", "h5"] = "image_folder"  # solo-learn's; it has no effect
    no_labels: bool = False  # Ignore the classes
    fraction: Share | None = None  # Train on this share of each class
    num_classes: Count | None = None  # Give it only to build a method without data
    channels: PositiveInt | A = _AUTO  # Of the images
    mean: list[float] | A = _AUTO  # Of each channel, from 0 to 1
    std: list[Positive] | A = _AUTO  # Of each channel
    max_pixels: PositiveInt = MAX_PIXELS  # Larger images are skipped
    max_skipped: Probability = 0.1  # The share of unreadable images that stops a run
    # [Where augmentation runs](data.md#executors)
    executor: Literal["workers", "device"] | A = _AUTO
    num_workers: Count | Auto = AUTO  # For each process
    # Of the loader's workers
    worker_start_method: Literal["auto", "fork", "spawn", "forkserver"] = AUTO


@dataclass(slots=True)
class ResizedCrop(Block, Generic[A]):
    enabled: bool = True  # If not, the view is the central square
    crop_min_scale: Share | A = 0.08  # Of the image's area
    crop_max_scale: Share = 1.0  # Of the image's area


@dataclass(slots=True)
class ColorJitter(Block):
    prob: Probability = 0.0
    brightness: NonNegative = 0.4
    contrast: NonNegative = 0.4
    saturation: NonNegative = 0.2
    hue: Annotated[float, Range(0, 0.5)] = 0.1


@dataclass(slots=True)
class Blur(Block, Generic[A]):
    prob: Probability = 0.0
    min_sigma: Positive = 0.1
    max_sigma: Positive | A = 2.0


@dataclass(slots=True)
class Chance(Block):
    prob: Probability = 0.0


@dataclass(slots=True)
class View(Block, Generic[A]):
    """One entry of `augmentations`. The operations run in this order."""

    rrc: ResizedCrop[A] = field(default_factory=ResizedCrop)
    color_jitter: ColorJitter = field(default_factory=ColorJitter)  # As in torchvision
    grayscale: Chance = field(default_factory=Chance)  # To grey
    gaussian_blur: Blur[A] = field(default_factory=Blur)  # Sigma is in pixels
    solarization: Chance = field(default_factory=Chance)  # Invert the brighter half
    equalization: Chance = field(default_factory=Chance)  # Flatten the histogram
    horizontal_flip: Chance = field(default_factory=Chance)  # Left to right
    vertical_flip: Chance = field(default_factory=Chance)  # Upside down
    rotate90: Chance = field(default_factory=Chance)  # One to three quarter turns
    rand_augment: str | None = None  # timm's policy, as `rand-m9-mstd0.5-inc1`
    crop_size: PositiveInt | A = _AUTO  # The view's side, in pixels
    relative_size: Share = 1.0  # An `auto` size, as a share of the global views'
    num_crops: Count | A = 1  # How many such views

    @property
    def count(self) -> int:
        """`num_crops`, where `auto` is six until the images turn out to be small."""
        return self.num_crops if isinstance(self.num_crops, int) else 6


@dataclass(slots=True)
class Optimizer(Block, Generic[A]):
    name: Literal["adamw", "adam", "lars", "sgd"] = "adamw"
    # Images in a step, over all devices; 256 if neither is given
    global_batch_size: PositiveInt | None = None
    batch_size: PositiveInt | None = None  # In its place: for each device and accumulation part
    # [Saves memory](distributed.md#when-memory-is-short)
    micro_batch_size: PositiveInt | None = None
    lr: NonNegative | A = _AUTO  # Before scaling
    lr_grid: list[Positive] | A | None = _AUTO  # In linear evaluation, one classifier for each
    # The rate is `lr` × global batch / 256, × its root, or `lr`
    lr_scaling: Literal["linear", "sqrt", "none"] = "linear"
    classifier_lr: NonNegative | A = _AUTO  # The online probe's rate
    scale_classifier_lr: bool = False  # Scale that with the batch too
    weight_decay: NonNegative | A = _AUTO
    final_weight_decay: NonNegative | None = None  # Reached on a cosine
    layer_decay: Probability | None = None  # Each layer's rate, as a share of the next one's
    exclude_bias_n_norm_wd: bool | A = _AUTO  # No decay for biases, norms, tokens and positions
    kwargs: Options = field(default_factory=Options)  # See below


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
    eta: Positive = 1e-3  # The trust coefficient
    eps: NonNegative = 1e-8
    clip_lr: bool = False  # Never let the trust ratio raise the step
    exclude_bias_n_norm: bool = False  # No trust ratio for biases and norms


OPTIMIZER_OPTIONS: dict[str, type] = {
    "adamw": AdamOptions,
    "adam": AdamOptions,
    "sgd": SGDOptions,
    "lars": LARSOptions,
}


@dataclass(slots=True)
class Scheduler(Block, Generic[A]):
    # `reduce` follows a plateau of `val_loss`
    name: Literal["warmup_cosine", "step", "exponential", "reduce", "none"] = "warmup_cosine"
    # If it would last the whole run, `auto` is used, with a warning
    warmup_epochs: NonNegative | A = _AUTO
    warmup_start_lr: NonNegative = 3e-5  # Not scaled
    min_lr: NonNegative = 0.0  # Not scaled
    # The epochs at which `step` multiplies by `gamma`
    lr_decay_steps: list[NonNegative] | None = None
    gamma: Share | A = _AUTO  # `exponential` multiplies by it at every epoch
    interval: Literal["step", "epoch"] = "step"  # How often the rate moves


@dataclass(slots=True)
class Checkpoint(Block):
    enabled: bool = True  # If not, it still saves on a signal and at the end
    dir: PathText = "trained_models"  # Where run folders go
    frequency: PositiveInt = 1  # In epochs
    every_n_steps: PositiveInt | None = None  # Also in mid-epoch
    keep_prev: bool = False  # Also keep each as `step-N.ckpt`


@dataclass(slots=True)
class AutoResume(Block):
    enabled: bool = True  # If not, a numbered sibling is started


@dataclass(slots=True)
class KNN(Block):
    enabled: bool = False  # At each validation, and before training
    k: PositiveInt = 20  # Neighbours that vote
    temperature: Positive = 0.07  # Of the votes, with `cosine`
    distance_func: Literal["cosine", "euclidean"] = "cosine"


@dataclass(slots=True)
class Wandb(Block):
    enabled: bool = False
    project: str = "solo"
    entity: str | None = None
    group: str | None = None  # A sweep sets its own name
    offline: bool = False  # Log into the run folder, for a later `wandb sync`


@dataclass(slots=True)
class TensorBoard(Block):
    enabled: bool = False  # Needs the extra `tensorboard`


@dataclass(slots=True)
class Report(Block):
    enabled: bool = True  # Write `report.html` at the end


@dataclass(slots=True)
class Performance(Block):
    disable_channel_last: bool = False


@dataclass(slots=True)
class Config(Block, Generic[A]):
    """An experiment, and how to launch it."""

    name: str | None = None  # Of the folder and in wandb; by default from the method
    method: str = "simclr"  # See [Methods](methods.md)
    # Python files or modules with your own methods and timm backbones
    imports: list[str] = field(default_factory=list)
    backbone: Backbone[A] = field(default_factory=Backbone)
    method_kwargs: Options = field(default_factory=Options)  # The method's options
    momentum: Momentum[A] | None = None  # For methods with a teacher.
    data: Data[A] = field(default_factory=Data)
    # A [preset](data.md#views), or a list of entries with these keys.
    augmentations: list[View[A]] = field(default_factory=list)
    optimizer: Optimizer[A] = field(default_factory=Optimizer)
    scheduler: Scheduler[A] = field(default_factory=Scheduler)
    knn_eval: KNN = field(default_factory=KNN)
    seed: int = 5
    max_epochs: PositiveInt | None = None  # 100 if no length is given
    max_steps: PositiveInt | None = None  # Where given, the length of the run and of every schedule
    accumulate_grad_batches: PositiveInt = 1  # Parts of the global batch
    gradient_clip_val: NonNegative | None = None  # The probe is left out
    gradient_clip_algorithm: Literal["norm", "value"] = "norm"
    sync_batchnorm: bool = True  # BatchNorm over the global batch
    precision: Precision | A = _AUTO  # On a GPU, float32 products use TF32

    pretrain_method: str | None = None  # For solo-learn's checkpoint without its `args.json`
    finetune: bool = False  # In `solo linear`, as are the next five: train the backbone too
    precompute: bool = False  # Extract the features once
    label_smoothing: Probability = 0.0
    mixup: NonNegative = 0.0  # Needs an even batch on each device
    cutmix: NonNegative = 0.0  # Needs an even batch on each device
    auto_augment: bool = False  # RandAugment

    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = AUTO
    # A number, or a list of GPUs; see [Launching](distributed.md#launching)
    devices: PositiveInt | list[Count] | Auto = AUTO
    num_nodes: PositiveInt = 1
    strategy: Strategy = AUTO  # `ddp_find_unused_parameters_true` allows unused parameters
    distributed_timeout: Positive = 1800.0  # Seconds to wait for another rank
    deterministic: bool = False  # Repeatable GPU kernels
    compile: bool | Auto = AUTO  # [torch.compile](performance.md#compiling)
    performance: Performance = field(default_factory=Performance)

    run_dir: PathText | None = None  # See [Run folders](resuming.md#which-folder)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    auto_resume: AutoResume = field(default_factory=AutoResume)
    wandb: Wandb = field(default_factory=Wandb)
    tensorboard: TensorBoard = field(default_factory=TensorBoard)
    report: Report = field(default_factory=Report)
    log_every_n_steps: PositiveInt = 10  # A row of `metrics.csv`
    check_val_every_n_epoch: Count = 1  # And at the end; 0 is never
    val_check_interval: PositiveInt | None = None  # In its place, a number of steps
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


ResolvedConfig = Config[Never]
ResolvedView = View[Never]


def frozen(cfg: Config) -> ResolvedConfig:
    """A read-only copy of a config whose `auto` keys have been given their values.

    It equals `cfg` and stays read-only when pickled. `copy.deepcopy`, `dataclasses.replace` and
    `load_config` give writable configs from it.
    """
    return read_only(cfg)
