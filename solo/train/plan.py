"""From a config to all that is known before the first step: nothing is `auto` afterwards."""

import copy
import os
from dataclasses import dataclass
from typing import Any

import torch

from solo import machine
from solo.backbones.configured import read_configured
from solo.backbones.store import read_model
from solo.checkpoints import fingerprint
from solo.config import Config
from solo.config.auto import PUBLISHED, Facts, Length, default_executor, run_length
from solo.config.experiment import to_yaml
from solo.config.fields import AUTO, known
from solo.config.registry import declaration
from solo.config.schema import LINEAR
from solo.data.dataset import Dataset, fit_to_data, is_at_hand, open_dataset
from solo.errors import ConfigError, log
from solo.methods import METHODS, BaseMethod, LinearModel
from solo.nn.batchnorm import batch_norms
from solo.nn.dropout import drop_layers, keyed
from solo.optim.setup import frozen_steps, peak_rate, warmup_is_too_long, warmup_steps
from solo.train.launch.layout import Layout, find_layout


@dataclass
class Plan:
    model: BaseMethod
    layout: Layout
    facts: Facts
    machine_chosen: list[str]  # the keys that were `auto` and depend on this machine

    @property
    def cfg(self) -> Config:
        return self.model.cfg

    @property
    def length(self) -> Length:
        return self.model.length

    @property
    def local_batch_size(self) -> int:
        shares = self.layout.world_size * self.cfg.accumulate_grad_batches
        return self.length.global_batch_size // shares


def make_plan(cfg: Config, layout: Layout, facts: Facts) -> Plan:
    cfg = fit_to_data(_with_absolute_paths(cfg), facts)
    length = run_length(cfg, facts.num_images, layout.world_size)
    chosen = [
        k
        for k, v in (("precision", cfg.precision), ("data.executor", cfg.data.executor))
        if v == AUTO
    ]
    on_gpu = bool(layout.gpus)
    bf16 = (on_gpu and not torch.cuda.is_available()) or machine.has_bf16(layout.device)
    if cfg.precision == AUTO:
        cfg.precision = "bf16-mixed" if bf16 else "16-mixed" if on_gpu else "32-true"
    elif cfg.precision == "bf16-mixed" and not bf16:
        log.warning(
            "This device has no bf16 instructions, so precision=bf16-mixed is emulated and several "
            "times slower. precision=auto picks what the hardware is good at."
        )
    elif cfg.precision == "16-mixed" and not on_gpu:
        log.warning("precision=16-mixed is very slow on most CPUs. precision=auto is faster.")
    if cfg.data.executor == AUTO:
        cfg.data.executor = default_executor(cfg, on_gpu)
    model = (LinearModel if cfg.method == LINEAR else METHODS[cfg.method])(cfg)
    model.set_length(length)
    model.managed = True
    plan = Plan(model, layout, facts, chosen)
    _warn_of_surprises(plan)
    return plan


def _with_absolute_paths(cfg: Config) -> Config:
    """So that the stored config means the same from any working directory."""
    cfg = copy.deepcopy(cfg)
    whole = os.path.abspath
    for key in ("train_path", "val_path"):
        if path := getattr(cfg.data, key):
            setattr(cfg.data, key, [*map(whole, path)] if isinstance(path, list) else whole(path))
    models: list[tuple[Any, str]] = [(cfg.backbone, "weights")]
    models += [(cfg.method_kwargs, "teacher")] * declaration(cfg.method).needs.frozen_teacher
    for block, key in models:
        if (path := getattr(block, key)) and os.path.exists(path):  # or else it is a hub name
            setattr(block, key, whole(path))
    return cfg


def check_labels(cfg: Config, dataset: Dataset) -> None:
    needs = (LinearModel if cfg.method == LINEAR else METHODS[cfg.method]).needs
    if needs.labels and not dataset.train.labelled:
        raise ConfigError(
            f"{cfg.method} needs labels: data.train_path must hold one folder for each class."
        )
    if dataset.val is None and cfg.method == LINEAR:
        raise ConfigError(
            "Linear evaluation needs labelled images in data.val_path, or data.val_fraction."
        )
    if dataset.val is None and cfg.scheduler.name == "reduce":
        raise ConfigError("scheduler.name: reduce follows the validation loss: give data.val_path.")
    if dataset.val is None and cfg.knn_eval.enabled:
        log.warning("kNN is off: it needs labels, and data.val_path or data.val_fraction.")


def _warn_of_surprises(plan: Plan) -> None:
    cfg, model, length = plan.cfg, plan.model, plan.length
    parts, chunk = cfg.accumulate_grad_batches, cfg.optimizer.micro_batch_size
    normalises = any(layer.training for layer in batch_norms(model))
    if parts > 1 and (model.needs.compares_samples or normalises):
        what = "negatives come from" if model.needs.compares_samples else "BatchNorm sees"
        log.warning(
            "With accumulate_grad_batches=%d, %s's %s %d images at a time, not the whole batch of "
            "%d. optimizer.micro_batch_size saves memory and keeps the whole batch in the loss.",
            *(parts, cfg.method, what, length.global_batch_size // parts, length.global_batch_size),
        )
    in_backbone = any(layer.training for layer in batch_norms(model.backbone))
    if chunk and chunk < plan.local_batch_size and in_backbone:
        log.warning(
            "With optimizer.micro_batch_size=%d the backbone's BatchNorm sees one chunk at a time, "
            "so the result differs from the whole batch's and depends on the number of devices.",
            chunk,
        )
    if normalises and not cfg.sync_batchnorm and plan.layout.world_size > 1:
        log.warning("With sync_batchnorm=false the result depends on the number of devices.")
    if warmup_is_too_long(cfg, length):
        log.warning(
            "scheduler.warmup_epochs=%g would last the whole run, so the warm-up takes %d steps.",
            *(cfg.scheduler.warmup_epochs, warmup_steps(cfg, length)),
        )
    if "adam" in cfg.optimizer.name and cfg.method != LINEAR and peak_rate(cfg, length) > 0.05:
        log.warning("optimizer.lr gives a rate of %g, very high for Adam.", peak_rate(cfg, length))
    if _draws_unkeyed_numbers(model):
        log.warning(
            "%s draws random numbers that solo cannot tie to a sample (see backbone.kwargs), so "
            "the result depends on the number of devices.",
            cfg.backbone.name,
        )


@torch.no_grad()
def _draws_unkeyed_numbers(model: BaseMethod) -> bool:
    net, size = model.backbone, model.spec.input_size
    norms = [layer for layer in batch_norms(net) if layer.training]
    with torch.random.fork_rng([]), keyed(drop_layers(net), torch.zeros(1).long()):
        for layer in norms:
            layer.eval()
        before = torch.get_rng_state()
        net(torch.zeros(1, len(model.spec.mean), size, size))
        for layer in norms:
            layer.train()
        return not torch.equal(before, torch.get_rng_state())


def inputs_of(cfg: Config, dataset: Dataset) -> dict[str, str]:
    """Fingerprints of what the config names by path alone."""
    inputs = {"data.train_path": dataset.train.fingerprint()}
    if cfg.backbone.weights:
        inputs["backbone.weights"] = fingerprint(read_configured(cfg).weights)
    if declaration(cfg.method).needs.frozen_teacher:
        inputs["method_kwargs.teacher"] = fingerprint(read_model(cfg.method_kwargs.teacher).weights)
    return inputs


def describe(plan: Plan, dataset: Dataset | None) -> str:
    cfg, length, layout, spec = plan.cfg, plan.length, plan.layout, plan.model.spec
    classes = f"{plan.facts.num_classes} classes" if plan.facts.num_classes else "no labels"
    data = f"{cfg.data.train_path or cfg.data.dataset}: {plan.facts.num_images} images, {classes}"
    if dataset is None:
        data += " (published figures; the files were not read)"
    elif dataset.val:
        data += f", {len(dataset.val)} for validation"
    views = " + ".join(f"{view.num_crops} × {view.crop_size} px" for view in cfg.augmentations)
    shares = f"{layout.world_size} × {plan.local_batch_size}"
    if cfg.accumulate_grad_batches > 1:
        shares += f" × {cfg.accumulate_grad_batches} accumulated"
    stem = " with the CIFAR stem" if spec.stem != "standard" else ""
    optimizer, processes = cfg.optimizer, "process" + "es" * (layout.world_size > 1)
    kind = "GPU" if layout.gpus else "CPU"
    lines = {
        "Method": f"{cfg.method} on {spec.architecture}{stem}",
        "Data": data,
        "Views": f"{views}, mean {spec.mean}, std {spec.std}, executor {cfg.data.executor}",
        "Devices": f"{layout.world_size} {kind} {processes}, {cfg.precision}",
        "Global batch": f"{length.global_batch_size} ({shares})",
        "Scaled rate": f"{peak_rate(cfg, length):.6g} ({optimizer.name}, lr {optimizer.lr:g}, "
        f"scaling {optimizer.lr_scaling})",
        "Steps": f"{length.total_steps} ({length.steps_per_epoch} an epoch, "
        f"{warmup_steps(cfg, length)} of warm-up)",
    }
    if cfg.optimizer.lr_grid:
        rates = ", ".join(f"{rate:g}" for rate in known(optimizer.lr_grid))
        lines["Rate grid"] = f"one classifier for each lr of {rates}"
    if cfg.backbone.frozen_share:
        lines["Head warm-up"] = f"the backbone is frozen for {frozen_steps(cfg, length)} steps"
    if cfg.momentum:
        lines["Teacher"] = (
            f"momentum {known(cfg.momentum.base_tau):g} to {cfg.momentum.final_tau:g}"
        )
    return "\n".join(f"{label + ':':14}{text}" for label, text in lines.items())


def dry_run(cfg: Config) -> str:
    """The resolved config as YAML, with the derived figures as comments. It downloads nothing."""
    layout = find_layout(cfg, check_hardware=False)
    published = cfg.data.dataset not in ("custom", "sample") and not is_at_hand(cfg)
    dataset = None if published else open_dataset(cfg)
    if dataset:
        check_labels(cfg, dataset)
    plan = make_plan(cfg, layout, dataset.facts if dataset else PUBLISHED[cfg.data.dataset])
    comments = "".join(f"# {line}\n" for line in describe(plan, dataset).splitlines())
    return to_yaml(plan.cfg) + comments
