"""One rank's run, from the config to the finished folder."""

import contextlib
import copy
from pathlib import Path
from typing import Any

import torch

from solo import distributed, files, signals
from solo.checkpoints import read_checkpoint
from solo.config import Config
from solo.config.experiment import to_yaml
from solo.data.dataset import Dataset, Given
from solo.errors import ConfigError, Interrupted, log
from solo.runs import REPORT, is_finished
from solo.train.launch.layout import Layout
from solo.train.loop.callbacks import RunCallback
from solo.train.loop.compile import tuned
from solo.train.loop.trainer import make_trainer, quiet_lightning
from solo.train.output.console import say, warnings_once
from solo.train.output.folder import Manifest, claim
from solo.train.output.saving import LAST, newest_whole
from solo.train.output.summary import finish, write_report
from solo.train.overview import describe
from solo.train.preparation import Run, open_data, prepare_run, read_weights, warn_of_surprises


def train(cfg: Config, layout: Layout, given: Given) -> Path:
    device, first = torch.device(layout.device), layout.rank == 0
    if layout.gpus:
        torch.cuda.set_device(device)
    with contextlib.ExitStack() as stack:
        group = distributed.process_group(
            layout.rank, layout.world_size, device, cfg.distributed_timeout
        )
        stack.enter_context(group)
        warnings = stack.enter_context(warnings_once(first))
        dataset = open_data(cfg, given)
        weights = read_weights(cfg)
        plan = prepare_run(cfg, layout, dataset.facts, weights)
        warn_of_surprises(plan)

        def take_folder() -> tuple[Path, Manifest, list[str]]:
            inputs = {"data.train_path": dataset.train.fingerprint()} | weights.fingerprints()
            chosen = [
                k
                for k, v in (("precision", cfg.precision), ("data.executor", cfg.data.executor))
                if v == "auto"
            ]
            wanted = Manifest.of(plan.cfg, inputs, chosen)
            folder, manifest = stack.enter_context(claim(plan.cfg, wanted))
            return folder, manifest, manifest.adopted(wanted)

        folder, manifest, adopted = distributed.on_first_rank(take_folder)
        kept = copy.deepcopy(plan.cfg)
        _adopt(kept, manifest, adopted)
        if kept != plan.cfg:
            plan = prepare_run(kept, layout, dataset.facts, weights)
        if distributed.on_first_rank(lambda: is_finished(folder)):
            if first:
                say(f"This run has already finished: {folder}")
                if not (folder / REPORT).exists():
                    write_report(plan, dataset, folder, None)
            return folder
        resumed = _checkpoint_to_resume(folder, manifest)
        distributed.on_first_rank(
            lambda: files.write_text(folder / "config.yaml", to_yaml(plan.cfg))
        )
        if first:
            say(f"{describe(plan, dataset)}\n{'Run folder:':14}{folder}")
            if resumed:
                say(f"Resuming from step {resumed['global_step']}.")
        with signals.listening():
            _fit(plan, dataset, folder, manifest, resumed, warnings)
        return folder


def _adopt(cfg: Config, manifest: Manifest, keys: list[str]) -> None:
    for key in keys:
        block, name = (cfg.data if key.startswith("data.") else cfg), key.rpartition(".")[2]
        if getattr(block, name) != manifest.experiment[key]:
            log.warning(
                "This run began with %s=%s and keeps it, though auto would pick %s here.",
                *(key, manifest.experiment[key], getattr(block, name)),
            )
            setattr(block, name, manifest.experiment[key])


def _checkpoint_to_resume(folder: Path, manifest: Manifest) -> dict[str, Any] | None:
    found: list[dict[str, Any] | None] = []

    def look() -> bool:
        found.append(checkpoint := newest_whole(folder))
        if checkpoint and checkpoint.get("run", {}).get("experiment") != manifest.experiment:
            raise ConfigError(f"{folder / LAST} comes from a different experiment than its folder.")
        return checkpoint is not None

    if not distributed.on_first_rank(look):
        return None
    if not found and not (folder / LAST).exists():
        raise ConfigError(f"run_dir: {folder} must be on a file system that all nodes share.")
    return found[0] if found else read_checkpoint(folder / LAST)


def _fit(
    plan: Run,
    dataset: Dataset,
    folder: Path,
    manifest: Manifest,
    resumed: dict[str, Any] | None,
    warnings: list[str],
) -> None:
    model = plan.model
    if plan.cfg.precision == "64-true":
        model.double()  # before loading, which would round to float32
    if resumed:
        model.on_load_checkpoint(resumed)
        model.load_state_dict(resumed["state_dict"])
        warnings += [text for text in resumed["history"]["warnings"] if text not in warnings]
    feed = plan.task.datamodule(plan.cfg)(plan, dataset)
    steward = RunCallback(plan, feed, folder, manifest, resumed)
    steward.history.warnings = warnings
    failed = False
    try:
        with tuned(plan), quiet_lightning(), torch.random.fork_rng([]):
            make_trainer(plan, steward, steward.io).fit(model, feed)
        feed.close()
        if steward.progress:
            steward.progress.close()
        history, tracker = steward.history, steward.tracker
        distributed.on_first_rank(lambda: finish(plan, dataset, folder, history, tracker))
    except BaseException as error:
        failed = not isinstance(error, Interrupted)
        raise
    finally:
        feed.close()
        steward.close(failed)
