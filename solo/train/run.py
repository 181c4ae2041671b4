"""One rank's run, from the config to the finished folder."""

import contextlib
import functools
from dataclasses import asdict
from pathlib import Path

import torch

from solo import distributed, signals, storage
from solo.checkpoints.shards import Checkpoint
from solo.config.dump import to_yaml
from solo.config.fields import AUTO
from solo.config.idle import warn_of_missing_data
from solo.config.schema import Config
from solo.config.tasks import PRETRAIN, task_name
from solo.data.dataset import Dataset
from solo.data.worker_faults import explaining_worker_faults
from solo.errors import warnings_once
from solo.exports.into_network import load_weights
from solo.methods import METHODS
from solo.run_files import CONFIG, MANIFEST, REPORT, is_finished
from solo.runs import code, lineage, resume, upgrade
from solo.runs.bucket import working_for
from solo.runs.folder import check_bucket, claim, find_stored_run, first_writes
from solo.runs.identity import StoredRun, check_scores_hold, listed, with_stored_settings
from solo.runs.manifest import Manifest
from solo.runs.parent import (
    Parent,
    copy_records,
    find_parent,
    forked_checkpoint,
    with_parents_choices,
)
from solo.runs.restore import checkpoint_to_resume
from solo.runs.work_folder import WorkFolder
from solo.serialization import write_json
from solo.terminal import say
from solo.train import forking
from solo.train.launch.layout import Layout
from solo.train.loggers import Tracker
from solo.train.loop import sharding, user_callbacks
from solo.train.loop.fit import fit
from solo.train.loop.state import History
from solo.train.objects import NO_OBJECTS, UserObjects
from solo.train.overview import describe
from solo.train.preparation import Run, as_rank, open_data, prepare_run, warn_of_surprises
from solo.train.summary import finish, write_report


def train(cfg: Config, layout: Layout, objects: UserObjects = NO_OBJECTS) -> Path:
    if task_name(cfg.method) == PRETRAIN:
        # A class of the user's script reaches a new process by pickle, which runs no `@register`.
        METHODS.setdefault(cfg.method, cfg.method_class)
    with as_rank(layout, cfg.distributed_timeout), contextlib.ExitStack() as stack:
        cache_gb = None if cfg.data.cache_gb == AUTO else float(cfg.data.cache_gb)
        stack.enter_context(storage.cache_limited_to(cache_gb))
        warnings = stack.enter_context(warnings_once(layout.rank == 0))
        distributed.on_first_rank(lambda: check_bucket(cfg))
        parent = distributed.on_first_rank(lambda: find_parent(cfg)) if cfg.fork_from else None
        cfg = with_parents_choices(cfg, parent)
        objects = user_callbacks.with_configured(cfg, objects)
        dataset = upgrade.with_stored_split(cfg, open_data(cfg, objects))
        dataset = lineage.without_seen_labels(cfg, objects.backbone, dataset)
        resume.check_groups(cfg, dataset)
        if objects.backbone is not None and layout.world_size > 1:
            _take_first_ranks_weights(objects.backbone)
        run, home, manifest = _begin(cfg, layout, dataset, objects, parent, stack)
        if manifest:
            folder = _work_folder(home, manifest, stack)
            _continue(cfg, run, dataset, folder, manifest, parent, warnings)
        elif layout.rank == 0 and not storage.exists(home / REPORT):
            write_report(run, dataset, WorkFolder(home), None)
        if objects.backbone is not None and layout.world_size > 1:
            _hand_over(objects.backbone, home)
        return home


def _work_folder(home: Path, manifest: Manifest, stack: contextlib.ExitStack) -> WorkFolder:
    """The other ranks only know its place."""
    if not storage.is_url(home):
        return WorkFolder(home)
    own: list[WorkFolder] = []

    def take() -> Path:
        own.append(stack.enter_context(working_for(home, manifest.run_id)))
        return own[0].path

    path = distributed.on_first_rank(take)
    return own[0] if own else WorkFolder(home, path)


def _continue(
    cfg: Config,
    run: Run,
    dataset: Dataset,
    folder: WorkFolder,
    manifest: Manifest,
    parent: Parent | None,
    warnings: list[str],
) -> None:
    """From the newest checkpoint, or else from the parent's or the start, to the end."""
    net = run.objects.backbone
    first_rank = run.layout.rank == 0
    sharding.check_folder(run, folder)
    checkpoint = checkpoint_to_resume(folder, manifest, run.layout.device, sharding.keys_of(run))
    resumes = checkpoint is not None
    if parent and not resumes:
        steps = run.length.total_steps
        checkpoint = forked_checkpoint(parent, steps, run.layout.device, sharding.keys_of(run))

    def describe_run() -> None:
        _write_settings(run, folder.path, manifest)
        if parent and not resumes:
            copy_records(parent, folder.path)
        lineage.record(cfg, net, functools.partial(run.task.trained_on, cfg, dataset), folder.path)
        folder.upload()

    distributed.on_first_rank(describe_run)
    warn_of_surprises(run)
    validates, labelled = dataset.val is not None, dataset.train.labelled
    warn_of_missing_data(cfg, validates, labelled, knn=run.cfg.knn_eval.enabled)
    if first_rank:
        say(describe(run, dataset))
        if manifest.fork:
            say(forking.describe(manifest.fork))
        say(f"{'Run folder:':15}{folder.home}")
    if checkpoint:
        resume.forget_incomparable_metrics(checkpoint, manifest)
        if not run.validates(dataset) and checkpoint["global_step"] < run.length.total_steps:
            resume.forget_validation(checkpoint)  # it would stand as the final weights' score
        if first_rank and resumes:
            say(f"Resuming from step {checkpoint['global_step']}.")
    with signals.listening(), explaining_worker_faults():
        with folder.uploading_on_failure():
            _fit(run, dataset, folder, manifest, checkpoint, warnings)
        distributed.on_first_rank(folder.upload)
    user_callbacks.name_public_files(run.objects, folder)
    if first_rank:
        say(f"Finished: {folder.home}")


def _hand_over(net: torch.nn.Module, home: Path) -> None:
    """Give the caller's network the result on every rank, whether it has the folder or not."""

    def load() -> None:
        load_weights(net, home)

    distributed.on_first_rank(load)
    _take_first_ranks_weights(net)
    vars(net)["loaded_from"] = str(home)


def _take_first_ranks_weights(net: torch.nn.Module) -> None:
    """Under a launcher, each process has initialised a network of its own."""
    state = distributed.on_first_rank(lambda: {k: v.cpu() for k, v in net.state_dict().items()})
    net.load_state_dict(state)


def _begin(
    cfg: Config,
    layout: Layout,
    dataset: Dataset,
    objects: UserObjects,
    parent: Parent | None,
    stack: contextlib.ExitStack,
) -> tuple[Run, Path, Manifest | None]:
    """Build the model and claim its folder, for as long as `stack` lasts.

    The manifest is None if the run has finished already.
    """
    start = resume.read_start(cfg, objects.backbone, layout.device, parent)
    build = functools.partial(
        prepare_run, layout=layout, stats=dataset.stats, weights=start.weights, objects=objects
    )
    run = build(cfg)

    def take_folder() -> tuple[Path, StoredRun | None, Manifest, bool]:
        wanted = Manifest.of(run.plan, dataset, start.inputs(), objects.backbone)
        wanted = forking.as_fork(wanted, parent, run, build)
        if start.missing and not find_stored_run(run.plan, wanted):
            raise start.missing
        folder, stored = stack.enter_context(claim(run.plan, wanted))
        if stored and stored.lengthened_from:
            resume.reopen(stored)
        return folder, stored, wanted, is_finished(folder)

    folder, stored, manifest, finished = distributed.on_first_rank(take_folder)
    if stored is None:
        return run, folder, manifest
    if finished:
        check_scores_hold(stored, manifest)
        if layout.rank == 0:
            _say_finished(stored)
        return run, folder, None
    distributed.on_first_rank(lambda: resume.warn_of_changes(stored))
    if stored.comparison.kept:
        run = build(with_stored_settings(run.cfg, stored.manifest.experiment))
    continued = functools.partial(resume.continued_manifest, stored, manifest, run.plan)
    return run, folder, distributed.on_first_rank(continued)


def _say_finished(stored: StoredRun) -> None:
    say(f"This run has already finished: {stored.folder}")
    if stored.comparison.kept:
        say(
            f"Its defaults have changed since:{listed(stored.comparison.kept, 'stored')}\n"
            "To train with the new ones, add auto_resume.enabled=false."
        )


def _write_settings(run: Run, folder: Path, manifest: Manifest) -> None:
    with first_writes(run.cfg):
        write_json(folder / MANIFEST, asdict(manifest))
        storage.write_text(folder / CONFIG, to_yaml(run.cfg))
        code.keep_copies(run.plan.asked, folder)


def _fit(
    run: Run,
    dataset: Dataset,
    folder: WorkFolder,
    manifest: Manifest,
    checkpoint: Checkpoint | None,
    warnings: list[str],
) -> None:
    history = History(**checkpoint["history"]) if checkpoint else History()
    warnings += [text for text in history.warnings if text not in warnings]
    history.warnings = warnings
    step = checkpoint["global_step"] if checkpoint else 0
    with Tracker(run.cfg, folder.path, manifest.run_id, step, folder.home) as tracker:
        fit(run, dataset, folder, manifest, checkpoint, history, tracker)
        distributed.on_first_rank(lambda: finish(run, dataset, folder, history, tracker))
