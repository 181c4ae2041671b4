"""The optimizer, its parameter groups, and the schedules of learning rate and weight decay."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from solo import distributed, schedules
from solo.config.auto import WARMUP_SHARE, Length, rate_factor
from solo.config.fields import AUTO
from solo.config.schema import ResolvedConfig
from solo.optim import from_timm
from solo.optim.lars import LARS
from solo.optim.muon import Muon

_OPTIMIZERS: dict[str, Any] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
    "lars": LARS,
    "muon": Muon,
}
PROBE = "classifier"


@dataclass(frozen=True)
class Trained:
    """A parameter, and how the optimizer treats it."""

    name: str
    param: Tensor
    rate_factor: float = 1.0  # on its learning rate
    scheduled: bool = True  # if not, it keeps the peak learning rate throughout
    decays: bool = True  # whether weight decay applies
    in_probe: bool = False  # the online probe has a learning rate of its own
    # Its learning rate is 0 for this many epochs, but at most for this fraction of the run.
    paused: tuple[float, float] = (0.0, 0.0)
    matrices: int = 0  # in its rows, for Muon to orthogonalise; 0 leaves it to AdamW

    @property
    def module(self) -> str:
        return self.name.partition(".")[0]


def peak_rate(cfg: ResolvedConfig, length: Length, probe: bool = False) -> float:
    """The learning rate after warmup. The config keeps the base one, so it is scaled only once."""
    factor = rate_factor(cfg, length.global_batch_size)
    if not probe:
        return cfg.optimizer.lr * factor
    return cfg.optimizer.classifier_lr * (factor if cfg.optimizer.scale_classifier_lr else 1.0)


def warmup_is_too_long(cfg: ResolvedConfig, length: Length) -> bool:
    epochs = cfg.scheduler.warmup_epochs
    if not cfg.scheduler.warms_up or epochs == AUTO:
        return False
    return float(epochs) * length.steps_per_epoch >= length.total_steps


def warmup_steps(cfg: ResolvedConfig, length: Length) -> int:
    if not cfg.scheduler.warms_up:
        return 0
    if cfg.scheduler.warmup_epochs == AUTO or warmup_is_too_long(cfg, length):
        return round(WARMUP_SHARE * length.total_steps)
    return round(float(cfg.scheduler.warmup_epochs) * length.steps_per_epoch)


def frozen_steps(cfg: ResolvedConfig, length: Length) -> int:
    """Fresh heads train alone for this long. The backbone then warms up for as long again."""
    return math.ceil(float(cfg.backbone.frozen_share) * length.total_steps)


def rate_at(step: int, peak: float, cfg: ResolvedConfig, length: Length) -> float:
    scheduler = cfg.scheduler
    if scheduler.interval == "epoch":
        step -= step % length.steps_per_epoch
    warmup = warmup_steps(cfg, length)
    if step >= warmup:
        return _rate_after_warmup(step, warmup, peak, cfg, length)
    decays_by_epoch = scheduler.name in ("step", "exponential")  # so also during the warmup
    top = _rate_after_warmup(warmup, warmup, peak, cfg, length) if decays_by_epoch else peak
    top_step = max(warmup - 1, 1) if scheduler.warmup_includes_peak else warmup
    return schedules.linear(min(scheduler.warmup_start_lr, top), top, step, top_step)


def _rate_after_warmup(
    step: int, warmup: int, peak: float, cfg: ResolvedConfig, length: Length
) -> float:
    scheduler = cfg.scheduler
    if scheduler.name == "exponential":
        gamma = 0.01 ** (1 / length.epochs) if scheduler.gamma == AUTO else float(scheduler.gamma)
        return peak * gamma ** (step // length.steps_per_epoch)
    if scheduler.name == "step":
        epoch = step / length.steps_per_epoch
        gamma = 0.1 if scheduler.gamma == AUTO else float(scheduler.gamma)
        return schedules.staircase(peak, gamma, epoch, scheduler.lr_decay_steps or [])
    if scheduler.name in ("none", "reduce"):
        return peak
    floor = min(scheduler.min_lr, peak)
    if scheduler.name == "warmup_stable_decay":
        decay = scheduler.decay_share * (length.total_steps - warmup)
        return schedules.linear(peak, floor, max(step - (length.total_steps - decay), 0), decay)
    return schedules.cosine(peak, floor, step - warmup, length.total_steps - warmup)


def build_optimizer(
    trained: Iterable[Trained], cfg: ResolvedConfig, length: Length, scaler: bool
) -> torch.optim.Optimizer:
    """Each top-level module gets its own groups. `scaler` says that a GradScaler may be used."""
    groups: dict[tuple[Any, ...], dict[str, Any]] = {}
    for entry in trained:
        schedule = (entry.rate_factor, entry.scheduled, entry.paused)
        kind = (entry.module, entry.decays, entry.matrices, schedule)
        if kind not in groups:
            groups[kind] = _empty_group(entry, cfg, length)
        groups[kind]["params"].append((entry.name, entry.param))
    settings = cfg.optimizer
    peak = peak_rate(cfg, length)
    if settings.name not in _OPTIMIZERS:
        return from_timm.build(settings.name, list(groups.values()), peak, settings.kwargs)
    options = {key: value for key, value in settings.kwargs.items() if key != "trust_classifier"}
    if "betas" in options:
        options["betas"] = tuple(options["betas"])
    if settings.name == "muon":
        options["dtype"] = torch.bfloat16 if cfg.precision == "bf16-mixed" else None
    elif settings.name != "lars":
        # A fused optimizer unscales float16 gradients itself, too late for clipping.
        fused = "adam" in settings.name and not scaler and _can_fuse(entry.param)
        options["fused" if fused else "foreach"] = True
    return _OPTIMIZERS[settings.name](list(groups.values()), peak, **options)


def _empty_group(first: Trained, cfg: ResolvedConfig, length: Length) -> dict[str, Any]:
    peak = first.rate_factor * peak_rate(cfg, length, first.in_probe)
    plain_name = first.decays or first.module == PROBE
    group = {
        "name": first.module if plain_name else f"{first.module}_no_decay",
        "params": [],
        "initial_lr": peak,
        "lr": peak,
        "decays": first.decays,
        "scheduled": first.scheduled,
        "rate_factor": first.rate_factor,
        "paused": first.paused,
    }
    if first.in_probe and cfg.optimizer.name == "lars":
        # The clipped ratio (LARC) does not shrink with the learning rate, and lets weights grow.
        options = cfg.optimizer.kwargs
        group["trust_ratio"] = options["clip_lr"] or options["trust_classifier"]
    if cfg.optimizer.name == "muon":
        group["matrices"] = first.matrices
    return group


def _can_fuse(param: Tensor) -> bool:
    return param.device.type in ("cpu", "cuda") and not distributed.is_sharded(param)


def layer_factors(backbone: nn.Module, decay: float, layers: dict[str, int]) -> dict[Tensor, float]:
    """Layer-wise decay: 1 for the last layer, and a further factor of `decay` for each before.

    `layers` has each parameter's layer by its name.
    """
    last = max(layers.values(), default=0)
    return {param: decay ** (last - layers[name]) for name, param in backbone.named_parameters()}


def beit_layer_factors(
    factors: dict[Tensor, float], decay: float, blocks: list[nn.Module]
) -> dict[Tensor, float]:
    """`layer_factors`, where only the parameters behind the last block keep the factor 1."""
    in_blocks = {param for block in blocks for param in block.parameters()}
    return {
        param: factor if factor == 1 and param not in in_blocks else factor * decay
        for param, factor in factors.items()
    }


def is_token_like(name: str, param: Tensor) -> bool:
    """Of the parameters that may be exempt from weight decay, those that are no bias or norm."""
    return param.ndim > 1 or name.endswith("_token")


def is_bias_like(name: str, param: Tensor) -> bool:
    return param.ndim <= 1 or name.endswith(("_token", "pos_embed", "weight_g", "bias_table"))


def set_for_step(
    optimizer: torch.optim.Optimizer, step: int, cfg: ResolvedConfig, length: Length, factor: float
) -> None:
    decay = cfg.optimizer.weight_decay
    final = cfg.optimizer.final_weight_decay
    position = step + cfg.scheduler.step_offset
    if final is not None:
        decay = schedules.cosine(decay, final, position, length.total_steps)
    frozen = frozen_steps(cfg, length)
    thawed = schedules.linear(0, 1, max(step + 1 - frozen, 0), frozen)
    for group in optimizer.param_groups:
        peak = group["initial_lr"]
        scale = (group["rate_factor"] or 1) if cfg.scheduler.scale_min_lr else 1
        scheduled = factor * scale * rate_at(position, peak / scale, cfg, length)
        group["lr"] = scheduled if group["scheduled"] else peak
        epochs, share = group["paused"]
        if step < min(epochs * length.steps_per_epoch, share * length.total_steps):
            group["lr"] = 0.0
        group["lr"] *= thawed if group["name"] in ("backbone", "backbone_no_decay") else 1
        group["weight_decay"] = decay if group["decays"] else 0.0
