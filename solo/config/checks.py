"""Mistakes that involve more than one key."""

import math

from solo.config.convert import leaves
from solo.config.fields import AUTO
from solo.config.registry import Needs
from solo.config.schema import LINEAR, Config
from solo.errors import ConfigError


def check(cfg: Config, needs: Needs) -> None:
    _check_views(cfg, needs)
    _check_optimizer(cfg)
    for key, value in leaves(cfg.backbone.kwargs, "backbone.kwargs."):
        if isinstance(value, float) and not math.isfinite(value):
            raise ConfigError(f"{key} must be a finite number, not {value}.", key)
    channels = cfg.data.channels
    for key in ("mean", "std"):
        value = getattr(cfg.data, key)
        if value != AUTO and (not value or channels not in (AUTO, len(value))):
            raise ConfigError(
                f"data.{key} needs a number for each of the {channels} data.channels, not {value}.",
                f"data.{key}",
            )
    if "in_chans" in cfg.backbone.kwargs:
        raise ConfigError("backbone.kwargs.in_chans follows from data.channels: set that instead.")
    if cfg.data.val_fraction and (cfg.data.val_path or cfg.data.dataset != "custom"):
        raise ConfigError(
            "data.val_fraction splits off a validation set, but there is one already."
        )
    for key in ("finetune", "precompute", "label_smoothing", "mixup", "cutmix", "auto_augment"):
        if getattr(cfg, key) and cfg.method != LINEAR:
            raise ConfigError(f"{key} is for `solo linear`, with pretrained_feature_extractor.")
    _check_evaluation(cfg)
    if isinstance(cfg.devices, list) and not 0 < len(cfg.devices) == len(set(cfg.devices)):
        raise ConfigError(f"devices must list at least one device, each once, not {cfg.devices}.")
    if cfg.data.no_labels and (needs.labels or cfg.knn_eval.enabled):
        user = f"method {cfg.method}" if needs.labels else "knn_eval.enabled"
        raise ConfigError(f"{user} needs labels, but data.no_labels is true.")
    if isinstance(cfg.devices, int | list):
        count = cfg.devices if isinstance(cfg.devices, int) else len(cfg.devices)
        global_batch_size(cfg, count * cfg.num_nodes)


def _check_evaluation(cfg: Config) -> None:
    frozen, grid = cfg.method == LINEAR and not cfg.finetune, cfg.optimizer.lr_grid
    for key, value in (
        ("optimizer.layer_decay", cfg.optimizer.layer_decay),
        ("backbone.train_last_blocks", cfg.backbone.train_last_blocks),
    ):
        if value and frozen:
            raise ConfigError(f"{key} needs finetune=true: the backbone is frozen.", key)
    if isinstance(grid, list) and not frozen:
        raise ConfigError(
            "Several rates (optimizer.lr_grid) share one pass only on a frozen backbone, in "
            "`solo linear`. Otherwise use `solo sweep`."
        )
    if isinstance(grid, list) and not 0 < len(grid) == len({f"{rate:g}" for rate in grid}):
        raise ConfigError(f"optimizer.lr_grid must list at least one rate, each once, not {grid}.")
    for key in ("finetune", "mixup", "cutmix", "auto_augment"):
        if cfg.precompute and getattr(cfg, key):
            raise ConfigError(f"precompute sees each image once, so it cannot go with {key}.")
    if cfg.precompute and cfg.strategy == "fsdp":
        raise ConfigError("precompute cannot go with strategy=fsdp.")


def _check_views(cfg: Config, needs: Needs) -> None:
    for i, view in enumerate(cfg.augmentations):
        crop, blur = view.rrc, view.gaussian_blur
        for block, low, high, low_value, high_value in (
            ("rrc", "crop_min_scale", "crop_max_scale", crop.crop_min_scale, crop.crop_max_scale),
            ("gaussian_blur", "min_sigma", "max_sigma", blur.min_sigma, blur.max_sigma),
        ):
            if AUTO not in (low_value, high_value) and float(low_value) > float(high_value):
                raise ConfigError(
                    f"augmentations.{i}.{block}.{low} ({low_value}) must not be above "
                    f"{high} ({high_value})."
                )
    total, count = cfg.num_views, cfg.num_global_views
    if count < needs.views:
        raise ConfigError(
            f"augmentations: {cfg.method} needs {needs.views} views of one crop_size at "
            f"the start of the list, and there are {count}. Raise num_crops, or add an entry."
        )
    if total > (needs.max_views or total):
        raise ConfigError(
            f"augmentations: {cfg.method} takes {needs.max_views} views, not {total}."
        )
    if cfg.data.executor == "device" and any(view.rand_augment for view in cfg.augmentations):
        raise ConfigError("RandAugment runs in the workers: set data.executor to auto or workers.")


def _check_optimizer(cfg: Config) -> None:
    options = cfg.optimizer.kwargs
    if cfg.optimizer.batch_size is None and cfg.optimizer.global_batch_size is None:
        raise ConfigError("optimizer.global_batch_size must be a whole number, not null.")
    if len(options.get("betas", "..")) != 2:
        raise ConfigError(
            f"optimizer.kwargs.betas needs two numbers, not {options.betas}.",
            "optimizer.kwargs.betas",
        )
    if options.get("nesterov") and (options.dampening or not options.momentum):
        raise ConfigError("optimizer.kwargs.nesterov needs a momentum above 0 and no dampening.")
    if cfg.scheduler.name == "step" and not cfg.scheduler.lr_decay_steps:
        raise ConfigError("scheduler.name: step needs scheduler.lr_decay_steps, a list of epochs.")
    if cfg.optimizer.global_batch_size:
        global_batch_size(cfg, 1)


def global_batch_size(cfg: Config, ranks: int) -> int:
    """Images in one optimizer step. Raises if they cannot be shared out evenly."""
    parts = cfg.accumulate_grad_batches
    shares = ranks * parts
    size = cfg.optimizer.global_batch_size or (cfg.optimizer.batch_size or 0) * shares
    if size % shares:
        below = size - size % shares
        sizes = f"{below} or {below + shares}" if below else str(shares)
        raise ConfigError(
            f"optimizer.global_batch_size ({size}) does not divide evenly over {ranks} devices × "
            f"{parts} accumulate_grad_batches. Use {sizes}."
        )
    if size // parts < 2 and cfg.method != LINEAR:
        key = "global_batch_size" if cfg.optimizer.global_batch_size else "batch_size"
        raise ConfigError(f"optimizer.{key} leaves 1 image in a batch; it takes at least 2.")
    return size
