"""The rules for a config that trains a classifier on top of stored weights."""

from solo.config import merge
from solo.config.command import command_of
from solo.config.files import Tree
from solo.config.schema import FINETUNE, LINEAR, PRECOMPUTED_EPOCHS, Config, ResizedCrop, View
from solo.errors import ConfigError, log

_NOT_BORROWED = (
    *("name", "run_dir", "method_kwargs", "momentum"),
    *("augmentations", "scheduler", "knn_eval", "fork_from"),
)
_BORROWED_OF_BACKBONE = ("name", "kwargs", "stem", "weights", "network")
_RAND_AUGMENT = "rand-m9-mstd0.5-inc1"


def borrow(tree: Tree, task: str | None) -> Tree:
    """The keys that `task` keeps of a config that was written for pretraining."""
    if tree["method"] in (LINEAR, FINETUNE):
        raise ConfigError(f"This config is for another task: run it with `solo {tree['method']}`.")
    log.warning(
        "This is a pretraining config (method: %s). %s takes its data, batch "
        "size, length and devices, and uses its own optimizer and views.",
        tree["method"],
        "Fine-tuning" if task == FINETUNE else "Linear evaluation",
    )
    optimizer = merge.block(tree, "optimizer")
    backbone = merge.block(tree, "backbone")
    kept = {key: value for key, value in tree.items() if key not in _NOT_BORROWED}
    kept["optimizer"] = {k: v for k, v in optimizer.items() if k.endswith("batch_size")}
    kept["backbone"] = {k: v for k, v in backbone.items() if k in _BORROWED_OF_BACKBONE}
    return kept


def complete(cfg: Config) -> None:
    """Fill in the defaults that depend on other keys."""
    if cfg.precompute:
        if cfg.max_steps is None:
            cfg.max_epochs = cfg.max_epochs or PRECOMPUTED_EPOCHS
        # Features are extracted from one view, which is the one that evaluation uses.
        first = cfg.augmentations[:1]
        cfg.augmentations = [View(ResizedCrop(False), crop_size=v.crop_size) for v in first]
    if cfg.auto_augment:
        for view in cfg.augmentations:
            view.rand_augment = view.rand_augment or _RAND_AUGMENT


def check(cfg: Config) -> None:
    """Raise a ConfigError for keys that do not go together."""
    for key, value in (
        ("optimizer.layer_decay", cfg.optimizer.layer_decay),
        ("backbone.train_last_blocks", cfg.backbone.train_last_blocks),
    ):
        if value and not cfg.finetune:
            raise ConfigError(f"{key} needs finetune=true: the backbone is frozen.", key)
    grid = cfg.optimizer.lr_grid
    if isinstance(grid, list) and not 0 < len(grid) == len({f"{lr:g}" for lr in grid}):
        raise ConfigError(
            f"optimizer.lr_grid must list at least one learning rate, each once, not {grid}."
        )
    for key in ("finetune", "mixup", "cutmix", "auto_augment"):
        if cfg.precompute and getattr(cfg, key):
            raise ConfigError(f"precompute sees each image once, so it cannot go with {key}.")
    if cfg.precompute and cfg.strategy == "fsdp":
        raise ConfigError("precompute cannot go with strategy=fsdp.")
    _check_protocol(cfg)
    if cfg.method == FINETUNE:
        _check_finetuning(cfg)


def _check_finetuning(cfg: Config) -> None:
    """It runs again once the targets have decided the task."""
    if not cfg.finetune:
        raise ConfigError(
            "finetune=false is for `solo linear`. To train only the head here, set "
            "backbone.frozen_share=1."
        )
    if cfg.knn_eval.enabled:
        raise ConfigError("knn_eval.enabled is for pretraining and `solo linear`. Leave it out.")
    if cfg.scheduler.name == "reduce":
        raise ConfigError(
            "scheduler.name=reduce would let the validation images steer training. Choose another "
            "schedule."
        )
    if cfg.label_smoothing and cfg.task in ("multilabel", "regression", "detection"):
        raise ConfigError(f"label_smoothing is for classes and masks, and the task is {cfg.task}.")
    if cfg.task not in ("segmentation", "detection"):
        return
    for key, is_set in {
        "augmentations.0.rand_augment": any(view.rand_augment for view in cfg.augmentations),
        "transform=": any(view.transform for view in cfg.augmentations),
        "view_schedule": cfg.view_schedule,
        "backbone.token_dropout": cfg.backbone.token_dropout,
        "data.fit=center": cfg.data.fit == "center",
    }.items():
        if is_set:
            raise ConfigError(
                f"{key} cannot be used for {cfg.task}, whose targets must stay in line with the "
                "pixels. Leave it out."
            )


def _check_protocol(cfg: Config) -> None:
    probe = cfg.probe
    if probe.attentive and (probe.features != "pooled" or probe.last_blocks > 1):
        raise ConfigError(
            "probe.attentive reads the last block's patch tokens, so it needs "
            "probe.features=pooled and probe.last_blocks=1."
        )
    if probe.attentive and (probe.batch_norm or cfg.precompute):
        key = "precompute" if cfg.precompute else "probe.batch_norm"
        raise ConfigError(
            f"{key} needs one vector for each image, so it cannot go with probe.attentive."
        )
    if probe.last_blocks > 1 and probe.features == "pooled":
        raise ConfigError(
            "probe.last_blocks needs probe.features=class_token, class_token_and_mean_patch or "
            "mean_patch. For the backbone's own features, set probe.last_blocks=1."
        )
    if probe.batch_norm and cfg.optimizer.global_batch_size == 1:
        raise ConfigError("probe.batch_norm needs an optimizer.global_batch_size of 2 or more.")


def fit_batch_size(cfg: Config, num_images: int, world_size: int) -> None:
    """A labelled set is often smaller than the default batch."""
    size = cfg.optimizer.global_batch_size
    if size and size > num_images and "optimizer.global_batch_size" not in command_of(cfg).keys:
        # Even on each GPU, as mixup needs.
        unit = 2 * world_size * cfg.accumulate_grad_batches
        cfg.optimizer.global_batch_size = num_images - num_images % unit or size
