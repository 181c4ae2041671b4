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
    MAX_REPEATS,
    MAX_SIZE,
    Auto,
    Count,
    NonNegative,
    Options,
    PathText,
    Positive,
    PositiveInt,
    Probability,
    Range,
    Repeats,
    Share,
    Side,
    Size,
)
from solo.config.freezing import Block, read_only

A = TypeVar("A", default=Auto, covariant=True)
_AUTO: Any = AUTO  # as the default of a key whose type has `A` in it

LINEAR = "linear"  # the `method` of a linear evaluation
DEFAULT_EPOCHS = 100
PRECOMPUTED_EPOCHS = 20
MAX_PIXELS = 150_000_000

SmallCount = Annotated[int, Range(0, MAX_REPEATS)]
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
    # The architecture: any timm name, a solo-learn name (`vit_small`, `swin_tiny`, ...) or
    # `small_cnn`. `auto` is the architecture of `weights`, or `resnet18` without them.
    name: str = AUTO
    # Arguments for the network's constructor, such as `{drop_path_rate: 0.1}` for stochastic depth.
    kwargs: Options = field(default_factory=Options)
    # The first layers of a ResNet. `cifar` is a 3×3 convolution without max pooling, for small
    # images. `cifar_padded` is solo-learn's version of it.
    stem: Literal["standard", "cifar", "cifar_padded"] | A = _AUTO
    # Pretrained weights to start from: any [MODEL](weights.md).
    weights: PathText | None = None
    # The fraction of the run for which the backbone is frozen and only the heads train. The
    # backbone's learning rate then warms up for as long again.
    frozen_share: Probability | A = _AUTO
    # Train only this many blocks at the end of the backbone, and freeze everything before them.
    train_last_blocks: PositiveInt | None = None
    # Gradient (activation) checkpointing: recompute activations in the backward pass, to
    # [save memory](distributed.md#when-memory-is-short).
    grad_checkpointing: bool = False


@dataclass(slots=True)
class Momentum(Block, Generic[A]):
    # The EMA momentum (decay) at the start. After each optimizer step, the teacher becomes
    # tau × teacher + (1 − tau) × student.
    base_tau: Probability | A = _AUTO
    # The EMA momentum at the end of the run, reached on a cosine schedule.
    final_tau: Probability = 1.0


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
    channels: Repeats | A = _AUTO
    # The mean of each channel for input normalisation, with pixel values from 0 to 1.
    mean: list[float] | A = _AUTO
    # The standard deviation of each channel for input normalisation.
    std: list[Positive] | A = _AUTO
    # Images with more pixels than this are skipped.
    max_pixels: PositiveInt = MAX_PIXELS
    # The run stops if more than this fraction of the images cannot be read.
    max_skipped: Probability = 0.1
    # [Where augmentation runs](data.md#executors): in the data loader's workers, or on the GPU.
    executor: Literal["workers", "device"] | A = _AUTO
    # The number of data loader workers for each GPU or training process.
    num_workers: SmallCount | Auto = AUTO
    # How multiprocessing starts the data loader's workers.
    worker_start_method: Literal["auto", "fork", "spawn", "forkserver"] = AUTO


@dataclass(slots=True)
class ResizedCrop(Block, Generic[A]):
    enabled: bool = True  # If false, the view is a centre crop.
    crop_min_scale: Share | A = 0.08  # The smallest crop, as a fraction of the image's area.
    crop_max_scale: Share = 1.0  # The largest crop, as a fraction of the image's area.


@dataclass(slots=True)
class ColorJitter(Block):
    prob: Probability = 0.0  # The probability of applying it.
    brightness: NonNegative = 0.4  # Brightness is scaled by a factor within 1 ± this.
    contrast: NonNegative = 0.4  # Contrast is scaled by a factor within 1 ± this.
    saturation: NonNegative = 0.2  # Saturation is scaled by a factor within 1 ± this.
    # Hue is shifted by up to this fraction of the colour circle.
    hue: Annotated[float, Range(0, 0.5)] = 0.1


@dataclass(slots=True)
class Blur(Block, Generic[A]):
    prob: Probability = 0.0  # The probability of applying it.
    min_sigma: Positive = 0.1  # The smallest standard deviation of the blur, in pixels.
    max_sigma: Positive | A = 2.0  # The largest standard deviation of the blur, in pixels.


@dataclass(slots=True)
class Chance(Block):
    prob: Probability = 0.0  # The probability of applying it.


@dataclass(slots=True)
class View(Block, Generic[A]):
    """One entry of `augmentations`. The operations run in this order."""

    rrc: ResizedCrop[A] = field(default_factory=ResizedCrop)  # Random resized crop.
    color_jitter: ColorJitter = field(default_factory=ColorJitter)  # Colour jitter.
    grayscale: Chance = field(default_factory=Chance)  # Conversion to grayscale.
    gaussian_blur: Blur[A] = field(default_factory=Blur)  # Gaussian blur.
    solarization: Chance = field(default_factory=Chance)  # Inversion of the bright pixels.
    equalization: Chance = field(default_factory=Chance)  # Histogram equalization.
    horizontal_flip: Chance = field(default_factory=Chance)  # A left-right flip.
    vertical_flip: Chance = field(default_factory=Chance)  # An upside-down flip.
    rotate90: Chance = field(default_factory=Chance)  # A rotation by 90, 180 or 270 degrees.
    # A RandAugment policy in timm's notation, such as `rand-m9-mstd0.5-inc1`.
    rand_augment: str | None = None
    # The image size (resolution) of the view: its height and width in pixels.
    crop_size: Side | A = _AUTO
    # For local crops with `crop_size: auto`: their size as a fraction of the global crops' size.
    relative_size: Share = 1.0
    # How many views of each image are made with these settings.
    num_crops: SmallCount | A = 1

    @property
    def count(self) -> int:
        """`num_crops`, where `auto` is six until the images turn out to be small."""
        return self.num_crops if isinstance(self.num_crops, int) else 6


@dataclass(slots=True)
class Optimizer(Block, Generic[A]):
    # The optimizer.
    name: Literal["adamw", "adam", "lars", "sgd"] = "adamw"
    # The total (effective) batch size: the images in one optimizer step, over all GPUs and all
    # gradient accumulation steps. If no batch size is given, it is the method's default or 256.
    global_batch_size: Size | None = None
    # The batch size for each GPU and gradient accumulation step, in place of `global_batch_size`.
    batch_size: Size | None = None
    # Run the backbone on this many images at a time, to
    # [save memory](distributed.md#when-memory-is-short). The loss still sees the whole batch.
    micro_batch_size: Size | None = None
    # The base learning rate, for a batch of 256. `lr_scaling` adapts it to the global batch size.
    lr: NonNegative | A = _AUTO
    # Base learning rates that a linear evaluation tries in one run, with a classifier for each.
    lr_grid: list[Positive] | A | None = _AUTO
    # The learning rate scaling rule. The peak learning rate is `lr` × global batch size / 256
    # (`linear`), `lr` × the square root of that ratio (`sqrt`), or `lr` itself (`none`).
    lr_scaling: Literal["linear", "sqrt", "none"] = "linear"
    # The learning rate of the online linear probe, which measures accuracy during pretraining.
    classifier_lr: NonNegative | A = _AUTO
    # Apply `lr_scaling` to `classifier_lr` too.
    scale_classifier_lr: bool = False
    # The weight decay, or its starting value if `final_weight_decay` is set.
    weight_decay: NonNegative | A = _AUTO
    # The weight decay at the end of the run, reached on a cosine schedule.
    final_weight_decay: NonNegative | None = None
    # Layer-wise learning rate decay: each layer's learning rate is this times the next layer's.
    layer_decay: Probability | None = None
    # Apply no weight decay to biases, normalisation layers, tokens and position embeddings.
    exclude_bias_n_norm_wd: bool | A = _AUTO
    # The optimizer's own options, which are listed at the end of this page.
    kwargs: Options = field(default_factory=Options)


@dataclass(slots=True)
class AdamOptions:
    # The decay rates of the running averages of the gradient and of its square.
    betas: list[Annotated[float, Range(0, 0.999999)]] = field(default_factory=lambda: [0.9, 0.999])
    eps: Positive = 1e-8  # Added to the denominator for numerical stability.
    amsgrad: bool = False  # Use the AMSGrad variant.


@dataclass(slots=True)
class SGDOptions:
    momentum: Probability = 0.9  # The optimizer's momentum factor.
    dampening: Probability = 0.0  # New gradients enter the momentum times 1 − this.
    nesterov: bool = False  # Use Nesterov momentum.


@dataclass(slots=True)
class LARSOptions(SGDOptions):
    eta: Positive = 1e-3  # The trust coefficient.
    eps: NonNegative = 1e-8  # Added to the trust ratio's denominator for numerical stability.
    clip_lr: bool = False  # Clip the trust ratio as LARC does, so that it never enlarges a step.
    exclude_bias_n_norm: bool = False  # Apply no trust ratio to biases and normalisation layers.


OPTIMIZER_OPTIONS: dict[str, type] = {
    "adamw": AdamOptions,
    "adam": AdamOptions,
    "sgd": SGDOptions,
    "lars": LARSOptions,
}


@dataclass(slots=True)
class Scheduler(Block, Generic[A]):
    # The learning rate schedule: linear warmup and then cosine decay (`warmup_cosine`), step decay,
    # exponential decay, a cut when `val_loss` reaches a plateau (`reduce`), or constant (`none`).
    name: Literal["warmup_cosine", "step", "exponential", "reduce", "none"] = "warmup_cosine"
    # The length of the learning rate warmup, in epochs. If that would be the whole run, `auto` is
    # used instead, with a warning.
    warmup_epochs: NonNegative | A = _AUTO
    # The learning rate at the start of the warmup. It is not scaled with the batch size.
    warmup_start_lr: NonNegative = 3e-5
    # The learning rate at the end of the cosine decay. It is not scaled with the batch size.
    min_lr: NonNegative = 0.0
    # The epochs (milestones) at which `step` multiplies the learning rate by `gamma`.
    lr_decay_steps: list[NonNegative] | None = None
    # The factor on the learning rate at each milestone (`step`) or each epoch (`exponential`).
    gamma: Share | A = _AUTO
    # Whether the learning rate is updated at every step or once an epoch.
    interval: Literal["step", "epoch"] = "step"


@dataclass(slots=True)
class Checkpoint(Block):
    # Save checkpoints during the run. If false, one is still saved on a signal and at the end.
    enabled: bool = True
    # The folder in which run folders are created, unless `run_dir` is given.
    dir: PathText = "trained_models"
    frequency: PositiveInt = 1  # Save a checkpoint every this many epochs.
    every_n_steps: PositiveInt | None = None  # Also save one every this many optimizer steps.
    keep_prev: bool = False  # Keep every checkpoint as `step-N.ckpt`, and not only the last.


@dataclass(slots=True)
class AutoResume(Block):
    # [Resume](resuming.md) a stopped run when its command is repeated. If false, a new run starts
    # in a numbered folder.
    enabled: bool = True


@dataclass(slots=True)
class KNN(Block):
    # Measure k-nearest-neighbour (kNN) accuracy before training and at each validation.
    enabled: bool = False
    k: Size = 20  # The number of neighbours that vote.
    temperature: Positive = 0.07  # The temperature that weights the votes, with `cosine`.
    # How the distance between two images' features is measured.
    distance_func: Literal["cosine", "euclidean"] = "cosine"


@dataclass(slots=True)
class Wandb(Block):
    enabled: bool = False  # Log the metrics to Weights & Biases.
    project: str = "solo"  # The W&B project.
    entity: str | None = None  # The W&B user or team; by default, your own.
    group: str | None = None  # The W&B group. In a sweep, the default is the sweep's name.
    offline: bool = False  # Log into the run folder, for a later `wandb sync`.


@dataclass(slots=True)
class TensorBoard(Block):
    enabled: bool = False  # Log the metrics for TensorBoard. It needs the extra `tensorboard`.


@dataclass(slots=True)
class Report(Block):
    enabled: bool = True  # Write `report.html` into the run folder at the end of the run.


@dataclass(slots=True)
class Performance(Block):
    # Do not use the channels-last memory format for convolutions.
    disable_channel_last: bool = False
    # Replay the forward and backward pass as a CUDA graph, which is meant for small networks on
    # one GPU. It is checked against the plain step, and turns itself off with a warning where it
    # cannot apply.
    cuda_graph: bool = False


@dataclass(slots=True)
class Config(Block, Generic[A]):
    """An experiment, and how to launch it."""

    # The name of the run, for its folder and for loggers. By default, the method and the dataset.
    name: str | None = None
    method: str = "simclr"  # The self-supervised [method](methods.md).
    # Python files or modules to import first, which register your own methods and backbones.
    imports: list[str] = field(default_factory=list)
    # The network (encoder) that is trained and exported.
    backbone: Backbone[A] = field(default_factory=Backbone)
    # The method's own [options](methods.md#options), such as its temperature and head sizes.
    method_kwargs: Options = field(default_factory=Options)
    # For methods with an EMA teacher (momentum encoder), whose weights are an exponential moving
    # average of the student's.
    momentum: Momentum[A] | None = None
    # The images, and how they are loaded.
    data: Data[A] = field(default_factory=Data)
    # The name of a [preset](data.md#views), or a list with one entry for each kind of view (crop).
    # `N` is an entry's position in the list, from 0.
    augmentations: list[View[A]] = field(default_factory=list)
    # The optimizer, batch size, learning rate and weight decay.
    optimizer: Optimizer[A] = field(default_factory=Optimizer)
    # How the learning rate changes over the run.
    scheduler: Scheduler[A] = field(default_factory=Scheduler)
    # kNN evaluation during pretraining. It needs labels and validation images.
    knn_eval: KNN = field(default_factory=KNN)
    # The random seed of the initial weights, the order of the data and the augmentations.
    seed: int = 5
    # The length of the run in epochs. If no length is given, it is 100, or 20 with `precompute`.
    max_epochs: PositiveInt | None = None
    # The length of the run, and so of every schedule, in optimizer steps. It replaces `max_epochs`.
    max_steps: PositiveInt | None = None
    # Gradient accumulation: the global batch is split into this many forward and backward passes.
    accumulate_grad_batches: Size = 1
    # Gradient clipping: the largest norm or value. The online linear probe is not clipped.
    gradient_clip_val: NonNegative | None = None
    # Whether gradient clipping limits the total norm of the gradients or each of their values.
    gradient_clip_algorithm: Literal["norm", "value"] = "norm"
    # Synchronized BatchNorm: compute its statistics over all GPUs.
    sync_batchnorm: bool = True
    # Full or mixed precision (AMP). On a GPU, float32 matrix products use TF32.
    precision: Precision | A = _AUTO

    # The method that trained a solo-learn checkpoint, if its `args.json` is missing.
    pretrain_method: str | None = None
    # In `solo linear`: fine-tune the backbone together with the classifier.
    finetune: bool = False
    # In `solo linear`: extract the features once, without augmentation, and train on those.
    precompute: bool = False
    # In `solo linear`: the label smoothing of the cross-entropy loss.
    label_smoothing: Probability = 0.0
    # In `solo linear`: the alpha of mixup, or 0 for none. It needs an even batch on each GPU.
    mixup: NonNegative = 0.0
    # In `solo linear`: the alpha of CutMix, or 0 for none. It needs an even batch on each GPU.
    cutmix: NonNegative = 0.0
    # In `solo linear`: apply RandAugment (`rand-m9-mstd0.5-inc1`). No recipe turns it on.
    auto_augment: bool = False

    # The kind of device to train on. `auto` takes a GPU if there is one.
    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = AUTO
    # The number of GPUs (or CPU processes) on each node, or a list of GPU indexes. See
    # [Launching](distributed.md#launching).
    devices: Repeats | list[Count] | Auto = AUTO
    num_nodes: Size = 1  # The number of machines in a multi-node run.
    # How training is distributed: DDP, or `fsdp` to shard the model. Use
    # `ddp_find_unused_parameters_true` if some parameters get no gradient.
    strategy: Strategy = AUTO
    # How many seconds a process waits for the others before the run fails.
    distributed_timeout: Annotated[float, Range(0, MAX_SIZE, open_low=True)] = 1800.0
    # Use deterministic GPU kernels, so that a run can be reproduced exactly.
    deterministic: bool = False
    # Use [torch.compile](performance.md#compiling). `auto` compiles long runs.
    compile: bool | Auto = AUTO
    # Settings that change only the speed.
    performance: Performance = field(default_factory=Performance)

    # The [run folder](resuming.md#which-folder), for checkpoints, metrics and weights. By default,
    # one is made in `checkpoint.dir`.
    run_dir: PathText | None = None
    # When and where checkpoints are saved.
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    # What happens when a run's folder exists already.
    auto_resume: AutoResume = field(default_factory=AutoResume)
    wandb: Wandb = field(default_factory=Wandb)  # Logging to Weights & Biases.
    tensorboard: TensorBoard = field(default_factory=TensorBoard)  # Logging to TensorBoard.
    report: Report = field(default_factory=Report)  # The HTML report of a run.
    # Log the training metrics to `metrics.csv` and the loggers every this many optimizer steps.
    log_every_n_steps: PositiveInt = 10
    # Validate every this many epochs, and at the end. 0 turns validation off.
    check_val_every_n_epoch: Count = 1
    # Validate every this many optimizer steps, in place of `check_val_every_n_epoch`.
    val_check_interval: PositiveInt | None = None
    enable_progress_bar: bool = True  # Show the progress of training in the terminal.

    # Key -> (text to store, value), for values that come from the environment. A run folder holds
    # the text, such as `${oc.env:NAME}`, because the value may be a secret.
    _templates: dict[str, tuple[str, str]] = field(default_factory=dict, repr=False, compare=False)
    # A solo.config.command.Command: what the user stated, as opposed to defaults.
    _command: Any = field(default=None, repr=False, compare=False)

    @property
    def num_views(self) -> int:
        return sum(view.count for view in self.augmentations)

    @property
    def num_global_views(self) -> int:
        """The leading views that are as large as the first, or whose size is still `auto`."""
        first = self.augmentations[0].crop_size if self.augmentations else AUTO
        count = 0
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
