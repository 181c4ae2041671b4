"""Stated keys that do nothing under another key's value.

Whoever states only such a key would train something else than they asked for, which is refused.
Whoever also states the other key has chosen, and gets a warning: a sweep or a shared file may hold
keys for several settings. Keys that cannot change the weights, or that only choose how something
would be done, only get the warning.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from solo.config.blocks.optimizer import optimizer_family
from solo.config.command import REMOVED, command_of
from solo.config.convert import is_under, leaves, plain
from solo.config.fields import AUTO
from solo.config.schema import FINETUNE, LINEAR, Config, Momentum, View
from solo.errors import ConfigError, log

_VALIDATION = ("val_check_interval", "limit_val_batches", "knn_eval")
# A method's options, and the one that turns them off when it is 0.
_OPTION_SWITCHES = {
    "gram_weight": ("gram_start", "gram_every", "gram_scale"),
    "queue_size": ("epoch_queue_starts",),
    "warmup_teacher_temperature_epochs": ("warmup_teacher_temperature",),
    "feature_loss_weight": ("feature_temperature",),
    "koleo_weight": ("koleo_group_size", "koleo_eps_on"),
    "prior_weight": ("prior_exponent",),
}


@dataclass(frozen=True)
class _Idle:
    keys: tuple[str, ...]  # each also stands for the keys below it
    need: str  # it follows "it needs"
    switch: str = ""  # whoever states this key has turned the feature off on purpose
    cause: str = ""  # the key that makes these idle; unless it is stated too, they are refused


def idle_keys(
    cfg: Config, stated: Collection[str], typed: Collection[str], refusable: Collection[str]
) -> dict[str, str]:
    """What each of the `stated` keys that does nothing in `cfg` would need.

    Args:
        cfg: as it was merged, before the task completes it.
        typed: those of `stated` that are overrides.
        refusable: those of `stated` that may raise a ConfigError.
    """
    rules = [*_of_schedule(cfg), *_of_training(cfg), *_of_views(cfg), *_of_output(cfg)]
    lengths = {"max_steps", "max_epochs"}
    if cfg.max_steps and lengths <= set(stated) and len(lengths.intersection(typed)) != 1:
        rules.append(_Idle(("max_epochs",), "a run without max_steps"))
    return _among(rules, cfg, stated, typed, refusable)


def warn_of(idle: dict[str, str]) -> None:
    for key, need in idle.items():
        log.warning("%s has no effect: it needs %s.", key, need)


def warn_of_missing_data(asked: Config, validates: bool, labelled: bool, knn: bool) -> None:
    """The keys that are idle for lack of validation images or of labels."""
    rules = []
    if not validates:
        keys = ("val_check_interval", "limit_val_batches", "check_val_every_n_epoch")
        rules.append(_Idle(keys, "labelled images in data.val_path, or data.val_fraction"))
    if not labelled:
        rules.append(_Idle(("optimizer.classifier_lr",), "labels, for the online probe"))
    if not knn:
        rules.append(_Idle(("knn_eval",), "knn_eval.enabled=true", "knn_eval.enabled"))
    warn_of(_among(rules, asked, _stated_keys(asked)))


def report_if_stated(asked: Config, key: str, need: str, cause: str = "") -> None:
    """For a key that turns out to be idle once the images or the network are known.

    It gets a warning, or is refused if it has a `cause` that is not stated.
    """
    stated = _stated_keys(asked)
    warn_of(_among([_Idle((key,), need, cause=cause)], asked, stated, refusable=stated))


def _stated_keys(cfg: Config) -> set[str]:
    return {key for key, value in command_of(cfg).keys.items() if value != REMOVED}


def _among(
    rules: list[_Idle],
    cfg: Config,
    stated: Collection[str],
    typed: Collection[str] = (),
    refusable: Collection[str] = (),
) -> dict[str, str]:
    """A key that holds its default, or turns something off, asks for nothing."""
    values = dict(leaves(plain(cfg)))
    views = [View() for _ in cfg.augmentations]
    defaults = dict(leaves(plain(Config(momentum=Momentum(), augmentations=views))))
    # A run's config.yaml and a sweep's point spell out every key, with what solo filled in.
    is_stored = {"distributed_timeout", "performance.cuda_graph", "report.enabled"} <= set(stated)
    found = {}
    for rule in (rule for rule in rules if rule.switch not in stated):
        for key in sorted(key for key in stated if is_under(key, *rule.keys)):
            value: Any = values.get(key)
            asks = value not in (None, False, AUTO, defaults.get(key))
            if not asks or (is_stored and key not in typed):
                continue
            name = key.rstrip("0123456789").removesuffix(".")  # a list, once
            if rule.cause and rule.cause not in stated and key in refusable:
                raise ConfigError(
                    f"{name} would have no effect: it needs {rule.need}. State {rule.cause}, or "
                    f"leave {name} out."
                )
            found[name] = rule.need
    return found


def _of_schedule(cfg: Config) -> Iterator[_Idle]:
    scheduler = cfg.scheduler
    readers = {
        "min_lr": ("warmup_cosine", "warmup_stable_decay"),
        "decay_share": ("warmup_stable_decay",),
        "decay_steps": ("warmup_stable_decay",),
        "lr_decay_steps": ("step",),
        "gamma": ("step", "exponential"),
    }
    for key, names in readers.items():
        if scheduler.name not in names:
            need = f"scheduler.name={' or '.join(names)}"
            yield _Idle((f"scheduler.{key}",), need, cause="scheduler.name")
    if scheduler.name == "warmup_stable_decay" and scheduler.decay_steps is not None:
        yield _Idle(("scheduler.decay_share",), "a run without scheduler.decay_steps")
    if scheduler.warms_up:
        return
    keys = ["warmup_epochs", "warmup_start_lr"]
    if "warmup_teacher_temperature" not in cfg.method_kwargs:
        keys.append("warmup_includes_peak")
    if scheduler.name not in readers["min_lr"]:
        keys.append("scale_min_lr")
    if scheduler.name in ("none", "reduce"):
        keys.append("interval")
        if cfg.optimizer.final_weight_decay is None:
            keys.append("step_offset")
    yield _Idle(tuple(f"scheduler.{key}" for key in keys), "scheduler.warmup=true")


def _of_training(cfg: Config) -> Iterator[_Idle]:
    optimizer = cfg.optimizer
    if not optimizer.layer_decay:
        yield _Idle(("optimizer.layer_decay_style",), "optimizer.layer_decay")
    excludes = optimizer.exclude_bias_n_norm_wd
    if not (optimizer_family(optimizer.name) == "adamw" if excludes == AUTO else excludes):
        yield _Idle(("optimizer.decay_tokens",), "optimizer.exclude_bias_n_norm_wd=true")
    if not cfg.gradient_clip_val:
        yield _Idle(("gradient_clip_algorithm",), "gradient_clip_val")
    if cfg.momentum and cfg.momentum.schedule == "constant":
        key = "momentum.schedule"
        yield _Idle(("momentum.final_tau",), f"{key}=cosine or linear", cause=key)
    if cfg.backbone.weights:
        fresh = ("backbone.zero_init_residual", "backbone.whitening_layer")
        yield _Idle(fresh, "a fresh network, without backbone.weights")
    else:
        key = "backbone.weights"
        yield _Idle(("backbone.network", "pretrain_method"), key, cause=key)
    probe = ("optimizer.classifier_lr", "optimizer.scale_classifier_lr")
    if cfg.method == FINETUNE:
        key = "method_kwargs.head_lr"
        yield _Idle(probe, f"pretraining: here {key} gives the head's learning rate", cause=key)
    if cfg.method == LINEAR:
        need = "pretraining: here the classifier's learning rate is optimizer.lr"
        yield _Idle(probe, need, cause="optimizer.lr")
        if not cfg.finetune:
            yield _Idle(("backbone.frozen_share",), "finetune=true", cause="finetune")
            yield _Idle(("backbone.grad_checkpointing",), "finetune=true")
    for switch, names in _OPTION_SWITCHES.items():
        if cfg.method_kwargs.get(switch) == 0:
            key = f"method_kwargs.{switch}"
            options = tuple(f"method_kwargs.{name}" for name in names)
            yield _Idle(options, f"{key} above 0", key, cause=key)


def _of_views(cfg: Config) -> Iterator[_Idle]:
    for number, view in enumerate(cfg.augmentations):
        place = f"augmentations.{number}"
        if cfg.precompute:
            names = plain(view).keys() - {"crop_size", "num_crops"}
            yield _Idle(tuple(f"{place}.{name}" for name in names), "precompute=false")
            continue
        for name in ("color_jitter", "gaussian_blur"):
            if not getattr(view, name).prob:
                switch = f"{place}.{name}.prob"
                yield _Idle((f"{place}.{name}",), f"{switch} above 0", switch, cause=switch)
        if not view.rrc.enabled:
            switch = f"{place}.rrc.enabled"
            yield _Idle((f"{place}.rrc",), f"{switch}=true", switch, cause=switch)
        if view.crop_size != AUTO:
            size = f"{place}.crop_size"
            yield _Idle((f"{place}.relative_size",), f"{size}=auto", cause=size)


def _of_output(cfg: Config) -> Iterator[_Idle]:
    if not cfg.check_val_every_n_epoch:
        yield _Idle(_VALIDATION, "check_val_every_n_epoch above 0, or nothing is validated")
    elif cfg.val_check_interval:
        yield _Idle(("check_val_every_n_epoch",), "a run without val_check_interval")
    if cfg.knn_eval.distance_func != "cosine":
        yield _Idle(("knn_eval.temperature",), "knn_eval.distance_func=cosine")
    if not cfg.wandb.enabled:
        yield _Idle(("wandb",), "wandb.enabled=true", "wandb.enabled")
    if not cfg.mlflow.enabled:
        yield _Idle(("mlflow",), "mlflow.enabled=true", "mlflow.enabled")
    if not cfg.checkpoint.enabled:
        names = ("frequency", "every_n_steps", "every_minutes")
        keys = tuple(f"checkpoint.{name}" for name in names)
        yield _Idle(keys, "checkpoint.enabled=true", "checkpoint.enabled")
