"""The `optimizer` and `scheduler` blocks."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Generic, Literal

from solo.config.blocks.auto import AUTO_DEFAULT, A
from solo.config.fields import (
    AUTO,
    Auto,
    Count,
    NonNegative,
    Options,
    Positive,
    PositiveInt,
    Probability,
    Range,
    Share,
    Size,
)
from solo.config.freezing import Block


@dataclass(slots=True)
class Optimizer(Block, Generic[A]):
    # The [optimizer](optimizers.md): `adamw`, `adam`, `sgd`, `lars`, `muon`, or any other name that
    # timm's optimizers have, such as `lamb` or `lion`.
    name: str = "adamw"
    # The total (effective) batch size: the images in one optimizer step, over all GPUs and all
    # gradient accumulation steps. If no batch size is given, it is the method's default or 256.
    global_batch_size: Size | None = None
    # The batch size for each GPU and gradient accumulation step, in place of `global_batch_size`.
    batch_size: Size | None = None
    # Run the backbone on this many images at a time, to
    # [save memory](memory.md). The loss still sees the whole batch.
    micro_batch_size: Size | None = None
    # The base learning rate, for a batch of 256. `lr_scaling` adapts it to the global batch size.
    lr: NonNegative | A = AUTO_DEFAULT
    # Base learning rates that a linear evaluation tries in one run, with a classifier for each.
    # `auto` is 0.1 to 100 times the automatic `lr`.
    lr_grid: list[Positive] | A | None = AUTO_DEFAULT
    # The learning rate scaling rule. The peak learning rate is `lr` × global batch size / 256
    # (`linear`), `lr` × the square root of that ratio (`sqrt`), or `lr` itself (`none`).
    lr_scaling: Literal["linear", "sqrt", "none"] = "linear"
    # The learning rate of the online linear probe, which measures accuracy during pretraining.
    # `auto` is 0.01 for Adam, and otherwise 0.1.
    classifier_lr: NonNegative | A = AUTO_DEFAULT
    # Apply `lr_scaling` to `classifier_lr` too.
    scale_classifier_lr: bool = False
    # The weight decay, or its starting value if `final_weight_decay` is set. `auto` is 0.05 for
    # AdamW, 1e-4 for SGD, 1e-6 for Adam and LARS, and 0 for a linear probe. For Muon from fresh
    # weights it is 4.5 / (peak learning rate × steps), from 0.05 to 1.
    weight_decay: NonNegative | A = AUTO_DEFAULT
    # The weight decay at the end of the run, reached on a cosine schedule.
    final_weight_decay: NonNegative | None = None
    # Layer-wise learning rate decay: each layer's learning rate is this times the next layer's.
    layer_decay: Probability | None = None
    # How `layer_decay` counts layers. With `timm`, the last block has the full learning rate. With
    # `beit`, as in DINOv2, only what follows it has, and a mask token is part of the first layer.
    layer_decay_style: Literal["timm", "beit"] = "timm"
    # Multiply the learning rate of each of the backbone's layers by the size of its starting
    # weights, over DINOv2's and to the nearest power of two. Released weights differ tenfold.
    relative_lr: bool = False
    # A factor on the learning rate of biases and normalisation layers, as in Barlow Twins.
    bias_lr_factor: Positive = 1.0
    # Apply no weight decay to biases, normalisation layers, tokens and position embeddings. `auto`
    # is true for AdamW and Muon.
    exclude_bias_n_norm_wd: bool | A = AUTO_DEFAULT
    # Apply weight decay to tokens, position embeddings and the prototypes' lengths in spite of
    # `exclude_bias_n_norm_wd`, as DINO, iBOT, DINOv2, I-JEPA and MAE do.
    decay_tokens: bool = False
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
    # Divide the trust ratio by the norm of (gradient + weight decay), as SimCLR, BYOL and Barlow
    # Twins do, and not by the sum of their norms.
    decay_in_norm: bool = False
    # Multiply by the learning rate before the momentum and not after it, as SimCLR does.
    lr_in_momentum: bool = False
    # Apply the trust ratio to the online linear probe even without `clip_lr`. The probe starts from
    # zero and LARS's steps are in proportion to the weights, so it then hardly learns.
    trust_classifier: bool = False


@dataclass(slots=True)
class MuonOptions:
    momentum: Annotated[float, Range(0, 0.999999)] = 0.9  # The momentum of the weight matrices.
    nesterov: bool = True  # Use Nesterov momentum.
    ns_steps: Annotated[int, Range(1, 100)] = 5  # The number of Newton-Schulz iterations.
    # A matrix whose shorter side is longer than this is orthogonalised in blocks, which bounds the
    # cost of a step. A step then takes at most 6 × `block_size` × `ns_steps` operations for each
    # parameter.
    block_size: Size = 256
    # AdamW's `betas`, for biases, normalisation layers, embeddings and prototypes.
    betas: list[Annotated[float, Range(0, 0.999999)]] = field(default_factory=lambda: [0.9, 0.999])
    eps: Positive = 1e-8  # AdamW's `eps`, for the same parameters.


OPTIMIZER_OPTIONS: dict[str, type] = {
    "adamw": AdamOptions,
    "adam": AdamOptions,
    "sgd": SGDOptions,
    "lars": LARSOptions,
    "muon": MuonOptions,
}
# Those of timm's optimizers that are tested on the sharded weights of FSDP.
SHARDABLE = ("adamax", "lion", "nadam", "nadamw", "radam", "radamw", "rmsprop", "sgdw")


def optimizer_family(name: str) -> str:
    """The one of `adamw`, `adam`, `sgd` and `lars` whose `auto` values suit this optimizer."""
    if re.search("lars|larc|adadelta", name):  # these take a learning rate near 1
        return "lars"
    if re.search("sgd|momentum|nesterov", name):
        return "sgd"
    decouples_decay = re.search("adamw|adamc|adamp|muon|lion|lamb|w$", name)
    return "adamw" if decouples_decay else "adam"


@dataclass(slots=True)
class Scheduler(Block, Generic[A]):
    # The learning rate schedule: linear warmup and then cosine decay (`warmup_cosine`), warmup, a
    # constant rate and then linear decay (`warmup_stable_decay`), step decay, exponential decay, a
    # cut when `val_loss` reaches a plateau (`reduce`), or constant (`none`).
    name: Literal[
        "warmup_cosine", "warmup_stable_decay", "step", "exponential", "reduce", "none"
    ] = "warmup_cosine"
    # Whether the learning rate warms up. With `auto` it does under the two `warmup_` schedules, and
    # under any other if you give `warmup_epochs`.
    warmup: bool | Auto = AUTO
    # The length of the learning rate warmup, in epochs. If that would be the whole run, `auto` is
    # used instead, with a warning. `auto` is 5% of the run.
    warmup_epochs: NonNegative | A = AUTO_DEFAULT
    # The learning rate at the start of the warmup. It is not scaled with the batch size.
    warmup_start_lr: NonNegative = 3e-5
    # Reach the peak in the warmup's last step and not in the step after it, as DINO, iBOT and
    # DINOv2 do. Their teacher's temperature warms up in the same way.
    warmup_includes_peak: bool = False
    # The learning rate at the end of the decay. It is not scaled with the batch size.
    min_lr: NonNegative = 0.0
    # Where a layer has a factor on its learning rate, as from `layer_decay`, apply the factor to
    # `min_lr` and `warmup_start_lr` too.
    scale_min_lr: bool = False
    # Read the schedules of learning rate and weight decay this many steps ahead. I-JEPA's is 1.
    step_offset: Count = 0
    # The epochs (milestones) at which `step` multiplies the learning rate by `gamma`.
    lr_decay_steps: list[NonNegative] | None = None
    # The factor on the learning rate at each milestone (`step`) or each epoch (`exponential`).
    # `auto` is 0.1 for `step`, and for `exponential` a decay to a hundredth over the run.
    gamma: Share | A = AUTO_DEFAULT
    # Whether the learning rate is updated at every step or once an epoch.
    interval: Literal["step", "epoch"] = "step"
    # With `warmup_stable_decay`: the fraction of the steps after the warmup in which it decays.
    decay_share: Share = 0.2
    # With `warmup_stable_decay`: the number of steps in which it decays, in place of `decay_share`.
    decay_steps: PositiveInt | None = None

    @property
    def warms_up(self) -> bool:
        if isinstance(self.warmup, bool):
            return self.warmup
        return self.name.startswith("warmup") or self.warmup_epochs not in (AUTO, 0)
