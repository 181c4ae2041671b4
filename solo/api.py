"""The commands that train, for Python. Only here does a method's or task's name become a class.

Importing torch takes seconds, so each function imports what needs it. `solo --help`, and most
mistakes in a config, then do not wait for it.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from solo import machine, storage
from solo.config.declaration import Declaration
from solo.config.fields import Options
from solo.config.load import ConfigSource, read_config
from solo.config.overrides import Override
from solo.config.schema import FINETUNE, LINEAR, Config
from solo.config.tasks import PRETRAIN, task_name
from solo.errors import ConfigError, did_you_mean
from solo.train.estimates.result import Estimate
from solo.train.objects import NO_OBJECTS, UserObjects
from solo.train.start import check_weights_are_named, launch
from solo.train.verification import Verdict, compare_layouts

if TYPE_CHECKING:
    from solo.batch import Batch


def load_config(
    source: ConfigSource = None,
    overrides: Iterable[str | Override] | None = None,
    *,
    linear: bool = False,
    task: str | None = None,
    method: type[Declaration] | None = None,
) -> Config:
    """Read and check a config. It touches neither data nor devices, so `auto` stays `auto`.

    Args:
        source: a recipe's name, a YAML file, a dict, a DictConfig or a Config.
        overrides: `KEY=VALUE` texts, as on the command line.
        linear: read it as a linear evaluation, even if it does not say so.
        task: the same for any task; `linear=True` is `task="linear"`.
        method: the class whose `Config`, `defaults` and `needs` apply, in place of those of the
            registered method that the key `method` names.

    Returns:
        A writable config, with an attribute for each key.

    Example:
        cfg = solo.load_config("quickstart", ["method=byol", "max_epochs=10"])
    """
    if isinstance(source, str | Path) and storage.is_url(source):  # such as a run's config.yaml
        with storage.reading(storage.spelled(source)):
            source = storage.local_file(source)
    cfg = read_config(
        source,
        overrides,
        task=LINEAR if linear else task,
        find_method=lambda name: method or method_class(name),
        check_optimizer=_check_optimizer,
    )
    cfg._task_class = _task_class(cfg.method)
    return cfg


def pretrain(
    cfg: ConfigSource,
    overrides: Iterable[str] | None = None,
    *,
    dataset: Any = None,
    val_dataset: Any = None,
    backbone: Any = None,
    transform: Any = None,
    callbacks: Any = None,
    logger: Any = None,
) -> Path:
    """Train a backbone, or continue the same experiment where it stopped.

    Args:
        cfg: a recipe's name, a YAML file, a dict, a DictConfig or a Config.
        overrides: `KEY=VALUE` texts, as on the command line.
        dataset: a torch Dataset to use in place of `data.train_path`.
        val_dataset: the same for `data.val_path`.
        backbone: any nn.Module from (B, C, H, W) images to (B, D) features. On return it holds
            the trained weights.
        transform: a list with one callable for each view, in place of `augmentations`.
        callbacks: Lightning's, one or a list.
        logger: Lightning's, one or a list.

    Returns:
        The run folder.

    Example:
        run_dir = solo.pretrain("quickstart", ["method=byol"])
    """
    objects = UserObjects(dataset, val_dataset, backbone, transform, callbacks, logger)
    folder = launch(config_for(PRETRAIN, cfg, overrides), objects=objects)
    if backbone is not None:
        from solo.backbones.own import checked
        from solo.exports.into_network import load_weights

        # A launcher's rank has got them from the first, and its node may lack the folder.
        has_them = getattr(checked(backbone, "backbone="), "loaded_from", None) == str(folder)
        if storage.exists(folder) or not has_them:
            load_weights(backbone, folder)
    return folder


def linear(
    cfg: ConfigSource,
    overrides: Iterable[str] | None = None,
    *,
    dataset: Any = None,
    val_dataset: Any = None,
    backbone: Any = None,
    transform: Any = None,
    callbacks: Any = None,
    logger: Any = None,
) -> Path:
    """Train a linear classifier on the frozen `backbone.weights`, or fine-tune them.

    Args:
        cfg: a recipe's name, a YAML file, a dict, a DictConfig or a Config.
        overrides: `KEY=VALUE` texts, as on the command line.
        dataset, val_dataset, backbone, transform, callbacks, logger: as for `solo.pretrain`.

    Returns:
        The run folder.

    Example:
        solo.linear("quickstart", [f"backbone.weights={run_dir}"])
    """
    objects = UserObjects(dataset, val_dataset, backbone, transform, callbacks, logger)
    return launch(config_for(LINEAR, cfg, overrides), objects=objects)


def finetune(
    cfg: ConfigSource = None,
    overrides: Iterable[str] | None = None,
    *,
    dataset: Any = None,
    val_dataset: Any = None,
    backbone: Any = None,
    transform: Any = None,
    callbacks: Any = None,
    logger: Any = None,
) -> Path:
    """Train `backbone.weights` on classes, several labels, numbers, masks or boxes.

    The task follows from the targets, and so do the input size, the batch size and the length.

    Args:
        cfg: a YAML file, a dict, a DictConfig or a Config; or None for the defaults.
        overrides: `KEY=VALUE` texts, as on the command line.
        dataset, val_dataset: torch Datasets of images with classes, in place of the paths.
        backbone: a pretrained nn.Module, in place of `backbone.weights`.
        transform, callbacks, logger: as for `solo.pretrain`.

    Returns:
        The run folder, which `solo.predict`, `solo.evaluate` and `solo.export` take.

    Example:
        run = solo.finetune({"backbone": {"weights": "run"}, "data": {"train_path": "cells"}})
    """
    objects = UserObjects(dataset, val_dataset, backbone, transform, callbacks, logger)
    return launch(config_for(FINETUNE, cfg, overrides, objects), objects=objects)


def estimate(
    cfg: ConfigSource,
    overrides: Iterable[str] | None = None,
    *,
    task: str = PRETRAIN,
    timed: bool = True,
    dataset: Any = None,
    val_dataset: Any = None,
    backbone: Any = None,
    transform: Any = None,
) -> Estimate:
    """The memory and the time that `solo.pretrain` would take. It writes no run folder.

    Args:
        cfg: a recipe's name, a YAML file, a dict, a DictConfig or a Config.
        overrides: `KEY=VALUE` texts, as on the command line.
        task: "linear" or "finetune" estimates that function instead.
        timed: whether to run a few steps for the time, if they fit in this machine.
        dataset, val_dataset, backbone, transform: as for `solo.pretrain`. The network is not
            changed.

    Returns:
        The figures. Printed, they are what `--estimate` shows.

    Example:
        print(solo.estimate("quickstart", ["optimizer.global_batch_size=512"]))
    """
    objects = UserObjects(dataset, val_dataset, backbone, transform)
    return estimate_config(config_for(task, cfg, overrides, objects), objects, timed)


def verify(cfg: ConfigSource, overrides: Iterable[str] | None = None, steps: int = 3) -> Verdict:
    """Compare a few steps on one device with the same steps on the config's devices.

    Both use float64 and plain SGD, because Adam and LARS hide a gradient of the wrong size. A
    config with one device is compared with two CPU processes.

    Args:
        cfg: a recipe's name, a YAML file, a dict, a DictConfig or a Config.
        overrides: `KEY=VALUE` texts, as on the command line.
        steps: the optimizer steps of each run.

    Returns:
        A verdict that is true if they agree. Printed, it names the first tensor that differs.

    Example:
        assert solo.verify("quickstart", ["method=byol"])
    """
    return compare_layouts(config_for(PRETRAIN, cfg, overrides), steps)


def pretrain_batches(
    cfg: ConfigSource, epoch: int = 0, dataset: Any = None, transform: Any = None
) -> Iterator["Batch"]:
    """One epoch of batches on the CPU, as training would see them.

    Args:
        cfg: a recipe's name, a YAML file, a dict, a DictConfig or a Config.
        epoch: it decides the order of the images, and their augmentations.
        dataset, transform: as for `solo.pretrain`.

    Returns:
        Batches of (B,) `indexes`, a list of normalised (B, C, H, W) `views`, and (B,) `targets`.
        Each also has `extras`, from `data.extra_columns` or a Dataset's other keys. Inside a
        process group, each rank gets its own share.

    Example:
        for indexes, views, targets in solo.data.pretrain_batches("quickstart"):
            ...
    """
    from solo.train.batches import epoch_batches

    return epoch_batches(load_config(cfg), epoch, dataset, transform)


def config_for(
    task: str,
    source: ConfigSource,
    overrides: Iterable[str] | None,
    objects: UserObjects = NO_OBJECTS,
) -> Config:
    """The config of the command `solo TASK`."""
    cfg = load_config(source, overrides, task=task)
    if task_name(cfg.method) != task:
        raise ConfigError(
            f"This config is for another task: run it with `solo {task_name(cfg.method)}`. To "
            "pretrain from stored weights, give backbone.weights in place of "
            "pretrained_feature_extractor."
        )
    check_weights_are_named(cfg, objects)  # here too, since a dry run launches nothing
    return cfg


def estimate_config(cfg: Config, objects: UserObjects = NO_OBJECTS, timed: bool = True) -> Estimate:
    with machine.importing():
        from solo.train.estimates.estimator import estimate_run

    return estimate_run(cfg, objects, timed)


def method_names() -> list[str]:
    from solo.methods import METHODS

    return sorted(METHODS)


def method_class(name: Any) -> Any:
    """The model's class, for a config whose key `method` has this value."""
    from solo.methods import METHODS

    if task := _task_class(name):
        return task.model_class
    if isinstance(name, str) and name in METHODS:
        return METHODS[name]
    names = method_names()
    raise ConfigError(
        f"method must be one of {', '.join(names)}, not {repr(name)[:80]}."
        f"{did_you_mean(str(name), names)} For a method of your own, list its file under imports.",
        "method",
    )


def _task_class(method: Any) -> Any:
    """None for pretraining, which the trainer does unless a task says otherwise."""
    if task_name(method) == PRETRAIN:
        return None
    from solo.tasks import TASK_CLASSES

    return TASK_CLASSES[method]


def _check_optimizer(name: str, options: Options) -> None:
    from solo.optim.from_timm import check_choice

    check_choice(name, options)
