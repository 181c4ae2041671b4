"""Mistakes that involve more than one key."""

import math
import os

from solo.config import supervised
from solo.config.blocks.optimizer import OPTIMIZER_OPTIONS, SHARDABLE
from solo.config.convert import leaves
from solo.config.declaration import Needs
from solo.config.fields import AUTO, MAX_REPEATS, MAX_SIDE, MAX_SIZE
from solo.config.schema import Backbone, Config
from solo.config.tasks import TASKS, task_name, trains_classifier
from solo.errors import ConfigError


def check(cfg: Config) -> None:
    """Raise a ConfigError if keys contradict each other, or what the method needs."""
    needs = cfg.method_class.needs
    _check_views(cfg, needs)
    _check_view_schedule(cfg)
    _check_optimizer(cfg)
    _check_backbone(cfg)
    _check_data(cfg, needs)
    _check_task(cfg)
    _check_devices(cfg)


def _check_backbone(cfg: Config) -> None:
    """`backbone.kwargs` has no types. This catches numbers that no constructor would survive."""
    for key, value in leaves(cfg.backbone.kwargs, "backbone.kwargs."):
        if isinstance(value, float) and not math.isfinite(value):
            raise ConfigError(f"{key} must be a finite number, not {value}.", key)
        limit = MAX_SIZE
        if "depth" in key or "layers" in key:
            limit = MAX_REPEATS
        elif "img_size" in key:
            limit = MAX_SIDE
        if isinstance(value, int | float) and value > limit:
            raise ConfigError(f"{key} must be at most {limit:,}, not {value:,}.", key)
    _check_staying_near(cfg)
    if "in_chans" in cfg.backbone.kwargs:
        raise ConfigError("backbone.kwargs.in_chans follows from data.channels: set that instead.")


def _check_staying_near(cfg: Config) -> None:
    if not trains_classifier(cfg.method):
        return
    defaults: Backbone = Backbone()
    for key in ("lora_rank", "anchor_weight", "weight_mix"):
        if getattr(cfg.backbone, key) != getattr(defaults, key):
            raise ConfigError(f"backbone.{key} is for `solo pretrain`.", f"backbone.{key}")


def _check_data(cfg: Config, needs: Needs) -> None:
    channels = cfg.data.channels
    for key in ("mean", "std"):
        value = getattr(cfg.data, key)
        if value != AUTO and (not value or channels not in (AUTO, len(value))):
            raise ConfigError(
                f"data.{key} needs a number for each of the {channels} data.channels, not {value}.",
                f"data.{key}",
            )
    window = cfg.data.value_range
    if isinstance(window, tuple) and window[0] >= window[1]:
        raise ConfigError(f"data.value_range must be [low, high], not {list(window)}.")
    if cfg.data.val_fraction and (cfg.data.val_path or cfg.data.dataset != "custom"):
        raise ConfigError(
            "data.val_fraction splits off a validation set, but there is one already. Remove it."
        )
    has_labelled_set = cfg.data.val_path and cfg.data.dataset == "custom"
    if cfg.data.no_labels and (needs.labels or (cfg.knn_eval.enabled and not has_labelled_set)):
        user = f"method {cfg.method}" if needs.labels else "knn_eval.enabled"
        raise ConfigError(f"{user} needs labels, but data.no_labels is true.")


def _check_devices(cfg: Config) -> None:
    if isinstance(cfg.devices, list) and not 0 < len(cfg.devices) == len(set(cfg.devices)):
        raise ConfigError(f"devices must list at least one device, each once, not {cfg.devices}.")
    # Under torchrun the keys only repeat what it has started, and spare ranks stay idle.
    if (count := devices_asked(cfg)) and "TORCHELASTIC_RUN_ID" not in os.environ:
        global_batch_size(cfg, count * cfg.num_nodes)


def devices_asked(cfg: Config) -> int | None:
    """How many devices each node uses, or None for `auto`."""
    if cfg.devices == AUTO:
        return None
    return cfg.devices if isinstance(cfg.devices, int) else len(cfg.devices)


def _check_task(cfg: Config) -> None:
    own_keys = TASKS[task_name(cfg.method)].keys
    defaults: Config = Config()
    for name, entry in TASKS.items():
        for key in entry.keys:
            if key not in own_keys and getattr(cfg, key) != getattr(defaults, key):
                weights = ", with pretrained_feature_extractor" * (cfg.method not in TASKS)
                raise ConfigError(f"{key} is for `solo {name}`{weights}.")
    classifies = trains_classifier(cfg.method)
    if classifies:
        supervised.check(cfg)
    if isinstance(cfg.optimizer.lr_grid, list) and (cfg.finetune or not classifies):
        raise ConfigError(
            "Several learning rates (optimizer.lr_grid) share one pass only on a frozen "
            "backbone, in `solo linear` without finetune=true. Otherwise use `solo sweep`."
        )


def _check_views(cfg: Config, needs: Needs) -> None:
    for i, view in enumerate(cfg.augmentations):
        crop = view.rrc
        blur = view.gaussian_blur
        if view.rotate90.prob and isinstance(view.crop_size, tuple):
            raise ConfigError(
                f"augmentations.{i}.rotate90 needs a square crop_size. Use the two flips instead."
            )
        _check_order(
            f"augmentations.{i}.rrc",
            crop_min_scale=crop.crop_min_scale,
            crop_max_scale=crop.crop_max_scale,
        )
        _check_order(
            f"augmentations.{i}.gaussian_blur", min_sigma=blur.min_sigma, max_sigma=blur.max_sigma
        )
    total = cfg.num_views
    count = cfg.num_global_views
    if count < needs.views:
        raise ConfigError(
            f"augmentations: {cfg.method} needs {needs.views} views of one crop_size at "
            f"the start of the list, and there are {count}. Raise num_crops, or add an entry."
        )
    if total > (needs.max_views or total):
        raise ConfigError(
            f"augmentations: {cfg.method} takes {needs.max_views} views, not {total}."
        )
    if cfg.data.executor == "device" and any(view.transform for view in cfg.augmentations):
        raise ConfigError("transform= runs in the workers: set data.executor to auto or workers.")
    if cfg.data.executor == "device" and any(view.rand_augment for view in cfg.augmentations):
        raise ConfigError("RandAugment runs in the workers: set data.executor to auto or workers.")


def _check_view_schedule(cfg: Config) -> None:
    start = 0.0
    for number, stage in enumerate(cfg.view_schedule):
        key = f"view_schedule.{number}.until"
        if not start < stage.until < 1:
            raise ConfigError(
                f"{key} must be above {start:g} and below 1, not {stage.until:g}: the stages come "
                "in order, and the run ends with the views of augmentations.",
                key,
            )
        start = stage.until
    if cfg.view_schedule and cfg.precompute:
        raise ConfigError("view_schedule changes the views, but precompute has none. Remove one.")


def _check_order(block: str, **bounds: float | str) -> None:
    """`bounds` are the two keys of `block` that hold a minimum and a maximum."""
    (low_key, low), (high_key, high) = bounds.items()
    if AUTO not in (low, high) and float(low) > float(high):
        raise ConfigError(f"{block}.{low_key} ({low}) must not be above {high_key} ({high}).")


def _check_optimizer(cfg: Config) -> None:
    options = cfg.optimizer.kwargs
    if cfg.optimizer.batch_size is None and cfg.optimizer.global_batch_size is None:
        raise ConfigError("optimizer.global_batch_size must be a whole number, not null.")
    name = cfg.optimizer.name
    is_own = name in OPTIMIZER_OPTIONS  # timm's optimizers check their options themselves
    if cfg.strategy == "fsdp" and not (is_own or name in SHARDABLE):
        raise ConfigError(
            f"optimizer.name: {name} is not known to work on the sharded weights of strategy=fsdp. "
            f"Use strategy=ddp, or one of {', '.join([*OPTIMIZER_OPTIONS, *SHARDABLE])}."
        )
    if is_own and "betas" in options and len(options.betas) != 2:
        raise ConfigError(
            f"optimizer.kwargs.betas needs two numbers, not {options.betas}.",
            "optimizer.kwargs.betas",
        )
    if is_own and options.get("nesterov") and (options.get("dampening") or not options.momentum):
        raise ConfigError("optimizer.kwargs.nesterov needs a momentum above 0 and no dampening.")
    if cfg.scheduler.name == "step" and not cfg.scheduler.lr_decay_steps:
        raise ConfigError("scheduler.name: step needs scheduler.lr_decay_steps, a list of epochs.")
    if cfg.optimizer.global_batch_size:
        global_batch_size(cfg, 1)


def global_batch_size(cfg: Config, ranks: int) -> int:
    """Images in one optimizer step. Raises if they cannot be divided evenly over `ranks`."""
    accumulation = cfg.accumulate_grad_batches
    divisor = ranks * accumulation
    size = cfg.optimizer.global_batch_size or (cfg.optimizer.batch_size or 0) * divisor
    if size % divisor:
        below = size - size % divisor
        sizes = f"{below} or {below + divisor}" if below else str(divisor)
        raise ConfigError(
            f"optimizer.global_batch_size ({size}) does not divide evenly over {ranks} devices × "
            f"{accumulation} accumulate_grad_batches. Use {sizes}."
        )
    if size // accumulation < (1 if trains_classifier(cfg.method) else 2):
        key = "global_batch_size" if cfg.optimizer.global_batch_size else "batch_size"
        raise ConfigError(f"optimizer.{key} leaves 1 image in a batch; it takes at least 2.")
    return size
