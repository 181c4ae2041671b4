"""From a loaded config to the processes that train."""

import contextlib
import functools
import io
from dataclasses import replace
from pathlib import Path
from typing import Any

from solo import launchers, machine, storage, torchrun
from solo.config.checks import global_batch_size
from solo.config.command import is_stated
from solo.config.schema import FINETUNE, Config
from solo.config.tasks import trains_classifier
from solo.errors import ConfigError, extra
from solo.train import elastic
from solo.train.failures import explaining_out_of_memory
from solo.train.launch.layout import Layout, find_layout
from solo.train.launch.processes import run_ranks
from solo.train.objects import NO_OBJECTS, UserObjects


def launch(cfg: Config, quiet: bool = False, objects: UserObjects = NO_OBJECTS) -> Path:
    check_before_launch(cfg, objects)
    if objects.backbone is not None:
        from solo.backbones.own import checked

        objects = replace(objects, backbone=checked(objects.backbone, "backbone="))
    if objects.callbacks is not None or objects.logger is not None:
        from solo.train.loop.user_callbacks import callbacks_of, loggers_of

        callbacks_of(objects)  # these raise for what is not Lightning's
        loggers_of(objects)
    layout = find_layout(cfg)
    agent = torchrun.find_agent()
    if agent and layout.elastic:
        elastic.check_config(cfg, layout)
        if layout.rank == 0:
            torchrun.prepare_for_changes(agent)
    if agent and layout.started and layout.world_size > 1 and not launchers.callers_group():
        return _train_under_torchrun(cfg, quiet, objects, layout)
    if len(layout.gpus) > 1:
        from solo.train.gpu_count import with_useful_gpus

        layout = with_useful_gpus(cfg, layout, objects)
    global_batch_size(cfg, layout.world_size)
    if layout.started:
        return _train(cfg, quiet, objects, layout)
    folder, states = run_ranks(functools.partial(_train_copies, cfg, quiet, objects), layout, cfg)
    if states:
        from solo.train.loop.user_callbacks import load_states

        load_states(objects, states)
    return folder


def check_before_launch(cfg: Config, objects: UserObjects = NO_OBJECTS) -> None:
    """The commonest mistakes, found before seconds go into starting processes."""
    check_weights_are_named(cfg, objects)
    if cfg.tensorboard.enabled:
        extra("tensorboard", "tensorboard", "tensorboard.enabled")
    if cfg.callbacks:
        with machine.importing():
            from solo.train.loop.user_callbacks import configured_classes

        configured_classes(cfg)
    for key in ("train_path", "val_path") if cfg.data.dataset == "custom" else ():
        path = getattr(cfg.data, key)
        if isinstance(path, str) and not storage.may_match(path):
            raise ConfigError(f"data.{key}: there is no file or folder {storage.absolute(path)}.")
    if cfg.mlflow.enabled:
        from solo.train.mlflow_logger import check_store

        check_store(cfg)


def check_weights_are_named(cfg: Config, objects: UserObjects = NO_OBJECTS) -> None:
    """A run needs them, though a model that is built by hand does not."""
    if cfg.method == FINETUNE:
        is_named = cfg.backbone.weights or is_stated(cfg, "backbone.name")
        if not is_named and objects.backbone is None:
            raise ConfigError(
                "backbone.weights is not set. Give the run folder, checkpoint, export or hub name "
                "to fine-tune, or set backbone.name to start from random weights."
            )
    elif trains_classifier(cfg.method) and not cfg.backbone.weights:
        raise ConfigError(
            "pretrained_feature_extractor is not set. Give the run folder, checkpoint, export "
            "or hub name to evaluate."
        )


def _train(cfg: Config, quiet: bool, objects: UserObjects, layout: Layout) -> Path:
    with machine.importing():
        from solo.train.run import train

    output = contextlib.redirect_stdout(io.StringIO()) if quiet else contextlib.nullcontext()
    with output, explaining_out_of_memory():
        if layout.gpus:
            from solo.train.estimates.refusal import refuse_what_cannot_fit

            refuse_what_cannot_fit(cfg, layout, objects)
        else:
            machine.hide_unusable_gpus()
        return train(cfg, layout, objects)


def _train_under_torchrun(cfg: Config, quiet: bool, objects: UserObjects, layout: Layout) -> Path:
    with machine.importing():
        from solo.train.launch.roster import run_as_member

    layout = elastic.with_idle_ranks(cfg, layout)
    global_batch_size(cfg, layout.world_size)
    train = functools.partial(_train, cfg, quiet, objects)
    return run_as_member(train, layout, cfg.distributed_timeout)


def _train_copies(
    cfg: Config, quiet: bool, objects: UserObjects, layout: Layout
) -> tuple[Path, dict[int, Any]]:
    """In a process that solo started. Also gives the state that its callbacks ended with."""
    folder = _train(cfg, quiet, objects, layout)
    from solo.train.loop.user_callbacks import states_of

    return folder, states_of(objects)
