"""What a run will do, in a few lines: at its start, and for `--dry-run`."""

import functools

from solo import torchrun
from solo.config.auto import PUBLISHED
from solo.config.blocks.views import shape_in_words
from solo.config.dump import to_yaml
from solo.config.fields import AUTO
from solo.config.schema import Config
from solo.data.dataset import Dataset, is_at_hand
from solo.data.infer.description import some
from solo.optim.schedule import frozen_steps, peak_lr, warmup_steps
from solo.runs.manifest import Manifest
from solo.runs.parent import Parent, find_parent, with_parents_choices
from solo.runs.resume import read_start
from solo.terminal import printable
from solo.train.elastic import with_idle_ranks
from solo.train.forking import as_fork
from solo.train.gpu_count import with_useful_gpus
from solo.train.launch.layout import Layout, find_layout
from solo.train.objects import NO_OBJECTS, UserObjects
from solo.train.preparation import Run, open_data, prepare_run, warn_of_surprises


def describe(run: Run, dataset: Dataset | None) -> str:
    cfg = run.cfg
    length = run.length
    spec = run.plan.spec
    optimizer = cfg.optimizer
    views = " + ".join(f"{v.num_crops} × {shape_in_words(v.crop_size)}" for v in cfg.augmentations)
    stem = " with the CIFAR stem" if spec.stem != "standard" else ""
    lines = {
        "Method": f"{cfg.method} on {spec.architecture}{stem}",
        "Data": _data(run, dataset),
        "Views": f"{views}, mean {spec.mean}, std {spec.std}, executor {cfg.data.executor}",
        "Devices": _devices(run),
        "Global batch": _batch(run),
        "Learning rate": f"{peak_lr(cfg, length):.6g} ({optimizer.name}, base learning rate "
        f"{optimizer.lr:g}, scaling {optimizer.lr_scaling})",
        "Steps": f"{length.total_steps} ({length.steps_per_epoch} in an epoch, "
        f"{warmup_steps(cfg, length)} of warmup)",
    }
    lines |= run.task.overview(run.model)
    lines |= dataset.overview() if dataset else {}
    if dataset and dataset.train.groups is not None and cfg.data.group_views and cfg.num_views > 1:
        group = cfg.data.group_column or "group"
        lines["Groups"] = (
            f"every second view is of another image with the same {group} "
            f"(data.group_views={cfg.data.group_views:g}; 0 turns this off)"
        )
    if optimizer.lr_grid:
        rates = ", ".join(f"{rate:g}" for rate in optimizer.lr_grid)
        lines["LR grid"] = f"one classifier for each learning rate of {rates}"
    if cfg.backbone.frozen_share:
        lines["Head warmup"] = f"the backbone is frozen for {frozen_steps(cfg, length)} steps"
    if cfg.backbone.freeze_batchnorm:
        lines["BatchNorm"] = "the backbone keeps its statistics (backbone.freeze_batchnorm)"
    if cfg.backbone.mixes_weights:
        mix = cfg.backbone.weight_mix
        share = "a share, chosen at the end," if mix == AUTO else f"{mix:.0%}"
        lines["Result"] = f"keeps {share} of the weights' change (backbone.weight_mix)"
    if cfg.momentum:
        end = "" if cfg.momentum.schedule == "constant" else f" to {cfg.momentum.final_tau:g}"
        lines["EMA teacher"] = (
            f"momentum {cfg.momentum.base_tau:g}{end}; the {cfg.momentum.network} is validated, "
            "evaluated and exported"
        )
    return "\n".join(f"{label + ':':15}{text}" for label, text in lines.items())


def _data(run: Run, dataset: Dataset | None) -> str:
    stats = run.plan.stats
    classes = f"{stats.num_classes} classes" if stats.num_classes else "no labels"
    if stats.targets:
        classes = f"with the targets {printable(some(stats.targets.names))}"
    name = run.cfg.data.train_path or run.cfg.data.dataset
    text = f"{name}: {stats.num_images} images, {classes}"
    if dataset is None:
        return f"{text} (published figures; the files were not read)"
    return f"{text}, {len(dataset.val)} for validation" if dataset.val else text


def _devices(run: Run) -> str:
    count = run.layout.world_size
    kind = "GPU" if run.layout.gpus else "CPU"
    idle = f" ({run.layout.idle_ranks} more idle)" if run.layout.idle_ranks else ""
    return f"{count} {kind} {'processes' if count > 1 else 'process'}{idle}, {run.cfg.precision}"


def _batch(run: Run) -> str:
    shares = f"{run.layout.world_size} × {run.local_batch_size}"
    if run.cfg.accumulate_grad_batches > 1:
        shares += f" × {run.cfg.accumulate_grad_batches} accumulated"
    return f"{run.length.global_batch_size} ({shares})"


def preview(cfg: Config, objects: UserObjects = NO_OBJECTS) -> tuple[Run, Dataset | None]:
    """The run that `cfg` asks for, even on a machine that lacks its GPUs or its public data set.

    It downloads no images. Where they are not at hand, their published figures stand in.
    """
    parent = find_parent(cfg)
    cfg = with_parents_choices(cfg, parent)
    layout = with_useful_gpus(cfg, find_layout(cfg, check_hardware=False), objects)
    if layout.started and torchrun.find_agent():
        layout = with_idle_ranks(cfg, layout)
    published = cfg.data.dataset not in ("custom", "sample") and not is_at_hand(cfg)
    dataset = None if published else open_data(cfg, objects)
    stats = dataset.stats if dataset else PUBLISHED[cfg.data.dataset]
    if parent and dataset:
        return _checked_fork(cfg, layout, dataset, objects, parent), dataset
    run = prepare_run(cfg, layout, stats, objects=objects)
    warn_of_surprises(run)
    return run, dataset


def _checked_fork(
    cfg: Config, layout: Layout, dataset: Dataset, objects: UserObjects, parent: Parent
) -> Run:
    start = read_start(cfg, objects.backbone, "cpu", parent)
    build = functools.partial(
        prepare_run, layout=layout, stats=dataset.stats, weights=start.weights, objects=objects
    )
    run = build(cfg)
    as_fork(Manifest.of(run.plan, dataset, start.inputs(), objects.backbone), parent, run, build)
    warn_of_surprises(run)
    return run


def dry_run(cfg: Config) -> str:
    """The resolved config as YAML, with the derived figures as comments."""
    run, dataset = preview(cfg)
    comments = "".join(f"# {line}\n" for line in describe(run, dataset).splitlines())
    return to_yaml(run.cfg) + comments
