"""Building the optimizer that a config names, and setting its rates for a step."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from timm.optim import param_groups_layer_decay
from torch import Tensor, nn

from solo import distributed, schedules
from solo.config import Config
from solo.config.auto import WARMUP_SHARE, Length, rate_factor
from solo.config.fields import AUTO, known
from solo.config.schema import LINEAR
from solo.optim.lars import LARS

_OPTIMIZERS: dict[str, Any] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
    "lars": LARS,
}
PROBE = "classifier"


def peak_rate(cfg: Config, length: Length, probe: bool = False) -> float:
    """The rate after warm-up. The config keeps the unscaled one, so it is never scaled twice."""
    factor = rate_factor(cfg, length.global_batch_size)
    if probe and cfg.method != LINEAR:
        scaled = cfg.optimizer.scale_classifier_lr
        return known(cfg.optimizer.classifier_lr) * (factor if scaled else 1.0)
    return known(cfg.optimizer.lr) * factor


def warmup_is_too_long(cfg: Config, length: Length) -> bool:
    epochs = cfg.scheduler.warmup_epochs
    if cfg.scheduler.name != "warmup_cosine" or epochs == AUTO:
        return False
    return float(epochs) * length.steps_per_epoch >= length.total_steps


def warmup_steps(cfg: Config, length: Length) -> int:
    if cfg.scheduler.name != "warmup_cosine":
        return 0
    if cfg.scheduler.warmup_epochs == AUTO or warmup_is_too_long(cfg, length):
        return round(WARMUP_SHARE * length.total_steps)
    return round(float(cfg.scheduler.warmup_epochs) * length.steps_per_epoch)


def frozen_steps(cfg: Config, length: Length) -> int:
    """Fresh heads train alone for this long. The backbone's rate then rises for as long again."""
    return math.ceil(float(cfg.backbone.frozen_share) * length.total_steps)


def rate_at(step: int, peak: float, cfg: Config, length: Length) -> float:
    scheduler = cfg.scheduler
    if scheduler.name in ("none", "reduce"):
        return peak
    if scheduler.name == "exponential":
        gamma = 0.01 ** (1 / length.epochs) if scheduler.gamma == AUTO else float(scheduler.gamma)
        return peak * gamma ** (step // length.steps_per_epoch)
    if scheduler.interval == "epoch":
        step -= step % length.steps_per_epoch
    if scheduler.name == "step":
        epoch = step / length.steps_per_epoch
        gamma = 0.1 if scheduler.gamma == AUTO else float(scheduler.gamma)
        return schedules.staircase(peak, gamma, epoch, known(scheduler.lr_decay_steps))
    warmup = warmup_steps(cfg, length)
    if step < warmup:
        return schedules.linear(min(scheduler.warmup_start_lr, peak), peak, step, warmup)
    floor = min(scheduler.min_lr, peak)
    return schedules.cosine(peak, floor, step - warmup, length.total_steps - warmup)


def build_optimizer(
    named: Iterable[tuple[str, Tensor, float, bool]], cfg: Config, length: Length, scaler: bool
) -> torch.optim.Optimizer:
    """From (name, parameter, factor on its rate, whether that follows the schedule).

    Each top-level module gets its own groups.
    """
    settings = cfg.optimizer
    groups: dict[tuple[str, bool, float, bool], dict[str, Any]] = {}
    for name, param, factor, scheduled in named:
        owner = name.partition(".")[0]
        exempt = settings.exclude_bias_n_norm_wd is True and _is_bias_like(name, param)
        decays = not exempt and (owner != PROBE or cfg.method == LINEAR)
        peak = factor * peak_rate(cfg, length, probe=owner == PROBE)
        title = owner if decays or owner == PROBE else f"{owner}_no_decay"
        group = {"name": title, "params": [], "initial_lr": peak, "lr": peak, "decays": decays}
        kind = owner, decays, factor, scheduled
        groups.setdefault(kind, group | {"scheduled": scheduled})["params"].append(param)
    options = dict(settings.kwargs)
    if "betas" in options:
        options["betas"] = tuple(options["betas"])
    if settings.name != "lars":
        # A fused optimizer unscales float16 gradients itself, too late for clipping.
        fused = not scaler and not distributed.is_sharded(param) and "adam" in settings.name
        options["fused" if fused and param.device.type in ("cpu", "cuda") else "foreach"] = True
    return _OPTIMIZERS[settings.name](list(groups.values()), peak_rate(cfg, length), **options)


def layer_factors(backbone: nn.Module, decay: float) -> dict[Tensor, float]:
    """By timm's layers: the last has the full rate, and each other `decay` times the next's."""
    groups = param_groups_layer_decay(backbone, layer_decay=decay)
    return {param: group["lr_scale"] for group in groups for param in group["params"]}


def _is_bias_like(name: str, param: Tensor) -> bool:
    return param.ndim <= 1 or name.endswith(("_token", "pos_embed", "weight_g", "bias_table"))


def set_for_step(
    optimizer: torch.optim.Optimizer, step: int, cfg: Config, length: Length, factor: float
) -> None:
    decay, final = known(cfg.optimizer.weight_decay), cfg.optimizer.final_weight_decay
    if final is not None:
        decay = schedules.cosine(decay, final, step, length.total_steps)
    frozen = frozen_steps(cfg, length)
    thawed = schedules.linear(0, 1, max(step + 1 - frozen, 0), frozen)
    for group in optimizer.param_groups:
        peak = group["initial_lr"]
        group["lr"] = factor * rate_at(step, peak, cfg, length) if group["scheduled"] else peak
        group["lr"] *= thawed if group["name"] in ("backbone", "backbone_no_decay") else 1
        group["weight_decay"] = decay if group["decays"] else 0.0
