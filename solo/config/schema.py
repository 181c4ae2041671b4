"""Every key of a config, with its type and its default. The comments become docs/reference/keys.md.

A config exists in two states. As the user *asked* for it, some keys may hold `"auto"`. Once it is
*resolved*, each of those has a value. Both states use the same dataclasses, and the type variable
`A` tells the type checker which one it is looking at. For `crop_size: PositiveInt | A`:

    Config           A is Auto    crop_size is an int or "auto"
    ResolvedConfig   A is Never   crop_size is an int

The keys that are typed with a plain `Auto` concern launching, not the result, and may stay `auto`.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, Literal, Never

from solo.config.blocks.auto import AUTO_DEFAULT, A
from solo.config.blocks.data import MAX_PIXELS as MAX_PIXELS
from solo.config.blocks.data import Data as Data
from solo.config.blocks.loggers import MLflow, TensorBoard
from solo.config.blocks.loggers import Wandb as Wandb
from solo.config.blocks.optimizer import OPTIMIZER_OPTIONS as OPTIMIZER_OPTIONS
from solo.config.blocks.optimizer import Optimizer as Optimizer
from solo.config.blocks.optimizer import Scheduler as Scheduler
from solo.config.blocks.probe import Probe
from solo.config.blocks.rank_eval import RankEval
from solo.config.blocks.views import ResizedCrop as ResizedCrop
from solo.config.blocks.views import View as View
from solo.config.blocks.views import ViewStage as ViewStage
from solo.config.declaration import Declaration
from solo.config.fields import (
    AUTO,
    MAX_SIZE,
    Auto,
    Count,
    Limit,
    NonNegative,
    Options,
    PathText,
    Positive,
    PositiveInt,
    Probability,
    Range,
    Repeats,
    Size,
)
from solo.config.freezing import Block, read_only

LINEAR = "linear"  # the `method` of a linear evaluation
FINETUNE = "finetune"  # the `method` of `solo finetune`
DEFAULT_EPOCHS = 100
PRECOMPUTED_EPOCHS = 20


Precision = Literal["32-true", "64-true", "bf16-mixed", "16-mixed"]
Task = Literal["classes", "multilabel", "regression", "segmentation", "detection"]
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
    # The [architecture](models.md): any timm name, a solo-learn name (`vit_small`, `swin_tiny`,
    # ...), `small_cnn`, `torchvision/NAME`, `transformers/CLASS`, or `MODULE:FUNCTION` for your
    # own. `auto` is the architecture of `weights`, or `resnet18` without them.
    name: str = AUTO
    # Arguments for the network's constructor, such as `{drop_path_rate: 0.1}` for stochastic depth.
    kwargs: Options = field(default_factory=Options)
    # The first layers of a ResNet. `cifar` is a 3×3 convolution without max pooling, for small
    # images. `cifar_padded` is solo-learn's version of it. For views of up to 64 px, `auto` is
    # `cifar` on a fresh ResNet, and gives a fresh `vit_tiny` to `vit_large` patches of 4 or 8 px.
    stem: Literal["standard", "cifar", "cifar_padded"] | A = AUTO_DEFAULT
    # Start each residual branch of a fresh ResNet at zero, by the scale of its last BatchNorm.
    # Networks without such blocks are not affected.
    zero_init_residual: bool = False
    # Give a fresh CNN a [fixed first layer that whitens](fast.md#a-whitening-first-layer) its
    # input. Other networks are not affected. It needs BatchNorm, and a first convolution with at
    # least 16 filters, overlapping windows, and one or three input channels.
    whitening_layer: bool = False
    # Pretrained weights to start from: any [MODEL](weights.md).
    weights: PathText | None = None
    # Which network to take if `weights` holds a student and an EMA teacher. `paper` is the one that
    # the method's paper evaluates. See [the default](weights.md#student-or-teacher).
    network: Literal["student", "teacher", "paper"] | None = None
    # The fraction of the run for which the backbone is frozen and only the heads train. The
    # backbone's learning rate then warms up for as long again. `auto` is 0.1 when pretraining from
    # `weights`, and otherwise 0.
    frozen_share: Probability | A = AUTO_DEFAULT
    # Keep the running statistics of the backbone's BatchNorm layers, and normalise with them in
    # training too. `auto` does so when [pretraining continues](weights.md#batchnorm) from weights.
    freeze_batchnorm: bool | A = AUTO_DEFAULT
    # Train only this many blocks at the end of the backbone, and freeze everything before them.
    train_last_blocks: PositiveInt | None = None
    # [LoRA](adapt.md#staying-near-the-start): each linear layer that trains learns only a change of
    # this rank. Whatever reads the run gets ordinary weights, with the change merged in.
    lora_rank: Size | None = None
    # The weight of a loss that [anchors](adapt.md#staying-near-the-start) the features to those of
    # the starting weights.
    anchor_weight: NonNegative = 0.0
    # [Weight interpolation](adapt.md#how-far-the-weights-move) after the last step: the share of
    # the trained weights in the result, with the starting weights as the rest. `auto` chooses it.
    weight_mix: Probability | Auto = 1.0
    # Gradient (activation) checkpointing: recompute activations in the backward pass, to
    # [save memory](memory.md).
    grad_checkpointing: bool = False
    # [Token dropout](fast.md#token-dropout): the fraction of each view's patches that a ViT does
    # not see in training. An EMA teacher and evaluation see all of them.
    token_dropout: Annotated[float, Range(0, 0.99)] = 0.0

    @property
    def mixes_weights(self) -> bool:
        return self.weight_mix != 1


@dataclass(slots=True)
class Momentum(Block, Generic[A]):
    # The EMA momentum (decay) at the start. After each optimizer step, the teacher becomes tau ×
    # teacher + (1 − tau) × student. `auto` is 1 − N / steps, from 0.7 to 0.996, where N is 20 for
    # most methods.
    base_tau: Probability | A = AUTO_DEFAULT
    # The EMA momentum at the end of the run.
    final_tau: Probability = 1.0
    # [Which network](weights.md#student-or-teacher) is the run's result: the one that validation
    # measures, and that all commands evaluate and export.
    network: Literal["student", "teacher"] = "student"
    # How the EMA momentum moves from `base_tau` to `final_tau`, or `constant` to keep `base_tau`.
    schedule: Literal["cosine", "linear", "constant"] = "cosine"


@dataclass(slots=True)
class Checkpoint(Block):
    # Save checkpoints during the run. If false, one is still saved on a signal and at the end.
    enabled: bool = True
    # The folder in which run folders are created, unless `run_dir` is given.
    dir: PathText = "trained_models"
    frequency: PositiveInt = 1  # Save a checkpoint every this many epochs.
    every_n_steps: PositiveInt | None = None  # Also save one every this many optimizer steps.
    # Also save one when this many minutes have passed since the last. Null turns that off.
    every_minutes: Positive | None = 10.0
    # Keep each checkpoint that `frequency` and `every_n_steps` ask for, as `step-N.ckpt`.
    keep_prev: bool = False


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
class Callback(Block):
    # A [Lightning callback](config.md#callbacks-and-profiling), as `MODULE:CLASS`.
    name: str
    kwargs: Options = field(default_factory=Options)  # The arguments of its constructor.

    def __post_init__(self) -> None:
        module, _, member = self.name.rpartition(":")
        if not (module and member.isidentifier()):
            raise ValueError(
                "write the name as MODULE:CLASS, as in lightning.pytorch.callbacks:EarlyStopping, "
                f"not {self.name[:80]!r}."
            )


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
    # The most gigabytes that the [cache of frozen layers](adapt.md#computing-frozen-layers-once)
    # may take in the run folder. A run that needs more computes those layers in every step.
    cache_disk_gb: NonNegative = 20.0
    # A cache of up to this many gigabytes is also held in each GPU's memory.
    cache_gpu_gb: NonNegative = 2.0


@dataclass(slots=True)
class Config(Block, Generic[A]):
    """An experiment, and how to launch it. Each key of the manual is an attribute.

    Example:
        cfg = solo.load_config("quickstart")
        cfg.optimizer.lr = 1e-3
    """

    # The name of the run, for its folder and for loggers. By default, the method and the dataset.
    name: str | None = None
    method: str = "simclr"  # The self-supervised [method](reference/methods.md).
    # Python files or modules to import first, which register your own methods and backbones.
    imports: list[str] = field(default_factory=list)
    # The network (encoder) that is trained and exported.
    backbone: Backbone[A] = field(default_factory=Backbone)
    # The method's own [options](reference/methods.md#options), such as its temperature and head
    # sizes.
    method_kwargs: Options = field(default_factory=Options)
    # For methods with an EMA teacher (momentum encoder), whose weights are an exponential moving
    # average of the student's.
    momentum: Momentum[A] | None = None
    # The images, and how they are loaded.
    data: Data[A] = field(default_factory=Data)
    # The name of a [preset](augmentation.md#presets), or a list with one entry for each kind of
    # view (crop). `N` is an entry's position in the list, from 0.
    augmentations: list[View[A]] = field(default_factory=list)
    # [Progressive resizing](fast.md#smaller-and-milder-views-first): the first stages of the run,
    # with smaller or milder views. After the last entry, the views are those of `augmentations`.
    view_schedule: list[ViewStage] = field(default_factory=list)
    # The optimizer, batch size, learning rate and weight decay.
    optimizer: Optimizer[A] = field(default_factory=Optimizer)
    # How the learning rate changes over the run.
    scheduler: Scheduler[A] = field(default_factory=Scheduler)
    # kNN evaluation during pretraining. It needs labels and validation images.
    knn_eval: KNN = field(default_factory=KNN)
    # RankMe and LiDAR, which rank runs without labels.
    rank_eval: RankEval = field(default_factory=RankEval)
    # A checkpoint or run whose whole state this run [continues](forking.md), under this run's keys.
    fork_from: PathText | None = None
    # The random seed of the initial weights, the order of the data and the augmentations.
    seed: int = 5
    # The length of the run in epochs. If no length is given, it is 100, or 20 with `precompute`.
    # `solo finetune` [chooses its own](finetuning.md#defaults).
    max_epochs: PositiveInt | None = None
    # The length of the run, and so of every schedule, in optimizer steps. It replaces `max_epochs`.
    max_steps: PositiveInt | None = None
    # End each epoch after this many optimizer steps (a whole number), or after this fraction of it.
    limit_train_batches: Limit | None = None
    # Validate on this many global batches of a fixed sample, or on this fraction of the images.
    limit_val_batches: Limit | None = None
    # Gradient accumulation: the global batch is split into this many forward and backward passes.
    accumulate_grad_batches: Size = 1
    # Gradient clipping: the largest norm or value. The online linear probe is not clipped.
    gradient_clip_val: NonNegative | None = None
    # Whether gradient clipping limits the total norm of the gradients or each of their values.
    gradient_clip_algorithm: Literal["norm", "value"] = "norm"
    # Synchronized BatchNorm: compute its statistics over all GPUs.
    sync_batchnorm: bool = True
    # Full or mixed precision (AMP). On a GPU, float32 matrix products use TF32. `auto` is
    # `bf16-mixed` if the hardware has bf16, and otherwise `16-mixed` on a GPU and `32-true` on a
    # CPU.
    precision: Precision | A = AUTO_DEFAULT

    # The method that trained a solo-learn checkpoint, if its `args.json` is missing.
    pretrain_method: str | None = None
    # In `solo finetune`: [what to learn](finetuning.md#tasks). `auto` follows from the targets.
    task: Task | Auto = AUTO
    # In `solo linear`: the [protocol](linear.md#protocols), which is what the classifier reads.
    probe: Probe = field(default_factory=Probe)
    # In `solo linear`: fine-tune the backbone together with the classifier.
    finetune: bool = False
    # In `solo linear`: extract the features once, without augmentation, and train on those.
    precompute: bool = False
    # In `solo linear` and `solo finetune`: the label smoothing of the cross-entropy loss.
    label_smoothing: Probability = 0.0
    # In `solo linear`: the alpha of mixup, or 0 for none. It needs an even batch on each GPU.
    mixup: NonNegative = 0.0
    # In `solo linear`: the alpha of CutMix, or 0 for none. It needs an even batch on each GPU.
    cutmix: NonNegative = 0.0
    # In `solo linear`: apply RandAugment (`rand-m9-mstd0.5-inc1`). No recipe turns it on.
    auto_augment: bool = False

    # The kind of device to train on. `auto` takes a GPU if there is one.
    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = AUTO
    # The number of GPUs (or CPU processes) on each node, or a list of GPU indexes. `auto` takes
    # [as many as make the run faster](distributed.md#how-many-gpus).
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
    mlflow: MLflow = field(default_factory=MLflow)  # Logging to MLflow.
    # Lightning callbacks, which run in each process. `N` is an entry's position in the list.
    callbacks: list[Callback] = field(default_factory=list)
    # Lightning's [profiler](config.md#callbacks-and-profiling). It writes into the run folder.
    # `simple` times each hook, `advanced` is cProfile, and `pytorch` records operators and a Chrome
    # trace.
    profiler: Literal["simple", "advanced", "pytorch"] | None = None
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
    # What `method` names. `solo.api` looks both up, and nothing below it does so again.
    _method_class: Any = field(default=Declaration, repr=False, compare=False)
    _task_class: Any = field(default=None, repr=False, compare=False)

    @property
    def method_class(self) -> Any:
        """The class that this config was loaded for, with its `Config`, `defaults` and `needs`."""
        return self._method_class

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
