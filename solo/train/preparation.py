"""From a config to a model that is ready for its first step."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from solo import distributed, machine
from solo.backbones.families import adapter_for
from solo.backbones.spec import OwnSpec
from solo.config.auto import DatasetStats, RunLength
from solo.config.fields import AUTO
from solo.config.idle import report_if_stated
from solo.config.schema import FINETUNE, Config, ResolvedConfig
from solo.config.tasks import trains_classifier
from solo.data.dataset import Dataset
from solo.data.statistics import is_off_scale
from solo.data.transformed import with_own_views
from solo.errors import ConfigError, log
from solo.methods import BaseMethod
from solo.nn.batchnorm import batch_norms
from solo.nn.dropout import drop_layers, keyed
from solo.optim.schedule import peak_lr, warmup_is_too_long, warmup_steps
from solo.plan import Plan, StartingWeights, resolve
from solo.plan.resolve import Hardware
from solo.progress import activity, show_on_this_rank
from solo.train import elastic
from solo.train.failures import parameters_must_fit
from solo.train.launch.layout import Layout
from solo.train.objects import NO_OBJECTS, UserObjects
from solo.train.task import TrainingTask, task_of

_HIGH_LR_FOR_ADAM = 0.05


@dataclass(frozen=True)
class Run:
    """A run as one rank sees it."""

    task: TrainingTask
    model: BaseMethod
    layout: Layout
    objects: UserObjects = NO_OBJECTS

    @property
    def plan(self) -> Plan:
        return self.model.plan

    @property
    def cfg(self) -> ResolvedConfig:
        return self.plan.cfg

    @property
    def length(self) -> RunLength:
        return self.plan.length

    def validates(self, dataset: Dataset) -> bool:
        """Whether there is anything to measure during training. Mixed weights have no probe."""
        cfg = self.cfg
        has_metrics = cfg.knn_eval.enabled or not cfg.backbone.mixes_weights
        return bool(dataset.val and cfg.check_val_every_n_epoch and has_metrics)

    @property
    def local_batch_size(self) -> int:
        """The images in one forward pass on one device."""
        shares = self.layout.world_size * self.cfg.accumulate_grad_batches
        return self.length.global_batch_size // shares

    @property
    def validation_batch_size(self) -> int:
        size = self.local_batch_size
        return min(size, self.cfg.optimizer.micro_batch_size or size)


@contextlib.contextmanager
def as_rank(layout: Layout, timeout: float) -> Iterator[None]:
    """Take this rank's device and its share of the cores, and join the other ranks."""
    device = torch.device(layout.device)
    if layout.gpus:
        torch.cuda.set_device(device)
    machine.limit_threads(layout.local_size)
    show_on_this_rank(layout.rank == 0)
    with distributed.process_group(layout.rank, layout.world_size, device, timeout, layout.store):
        yield


def open_data(cfg: Config, objects: UserObjects = NO_OBJECTS) -> Dataset:
    """The task's images, if they have the labels that the config needs."""
    dataset = task_of(cfg).open_dataset(cfg, objects.datasets)
    check_data(cfg, dataset)
    return with_own_views(dataset, cfg, objects.transform, cfg.method_class.needs.views)


def check_data(cfg: Config, dataset: Dataset) -> None:
    if cfg.method_class.needs.labels and not dataset.train.labelled:
        raise ConfigError(
            f"{cfg.method} needs labels: data.train_path must hold one folder for each class, or "
            "be a table with a column of classes."
        )
    if (dataset.val is None or dataset.bank) and cfg.scheduler.name == "reduce":
        raise ConfigError("scheduler.name: reduce follows the validation loss: give data.val_path.")
    if cfg.backbone.mixes_weights and cfg.scheduler.name == "reduce":
        raise ConfigError(
            "scheduler.name: reduce follows the online probe's loss, and with backbone.weight_mix "
            "there is no probe. Choose another schedule."
        )
    if dataset.val is None and cfg.knn_eval.enabled:
        log.warning("kNN is off: it needs labels, and data.val_path or data.val_fraction.")
    if dataset.train.groups is None:
        report_if_stated(cfg, "data.group_views", "groups", cause="data.group_column")


def prepare_run(
    cfg: Config,
    layout: Layout,
    stats: DatasetStats,
    weights: StartingWeights | None = None,
    objects: UserObjects = NO_OBJECTS,
) -> Run:
    """Resolve the config and build the model, on the CPU. Reads `weights` if they are not given."""
    weights = weights or StartingWeights.read(cfg, objects.backbone)
    processes = layout.local_size if layout.started else 1
    with activity("Building the model"), parameters_must_fit(processes):
        hardware = Hardware(layout.device, layout.world_size, layout.store is not None)
        plan = resolve(cfg, stats, weights.backbone, hardware, objects.backbone)
        model = cfg.method_class.from_plan(plan, weights)
    run = Run(task_of(cfg), model, layout, objects)
    if layout.elastic:
        _refuse_ties_to_layout(run)
    return run


def _refuse_ties_to_layout(run: Run) -> None:
    """Whatever today's number of processes is, since the next start may have another."""
    cfg, model = run.cfg, run.model
    batch = run.length.global_batch_size
    if batch != run.plan.asked.optimizer.global_batch_size and cfg.method != FINETUNE:
        raise elastic.refusal(
            "the default batch is cut to fit these few images and that number",
            f"Set optimizer.global_batch_size={batch}.",
        )
    depends = "the result depends on it"
    if not cfg.sync_batchnorm and _normalises(model):
        raise elastic.refusal(f"with sync_batchnorm=false {depends}", "Set sync_batchnorm=true.")
    chunk = cfg.optimizer.micro_batch_size or batch
    if chunk < batch // cfg.accumulate_grad_batches and _normalises(model.backbone):
        raise elastic.refusal(
            f"with optimizer.micro_batch_size and BatchNorm in the backbone {depends}",
            "Use accumulate_grad_batches or backbone.grad_checkpointing=true in its place.",
        )
    if _draws_unkeyed_numbers(model):
        raise elastic.refusal(
            f"{cfg.backbone.name} draws random numbers that solo cannot tie to a sample, so "
            f"{depends}",
            "Turn those layers off in backbone.kwargs, or give torchrun one number of nodes.",
        )


def _normalises(net: torch.nn.Module) -> bool:
    """Whether it has BatchNorm that uses each batch's statistics."""
    return any(layer.training for layer in batch_norms(net))


def warn_of_surprises(run: Run) -> None:
    cfg = run.cfg
    lr = peak_lr(cfg, run.length)
    if (
        "adam" in cfg.optimizer.name
        and lr > _HIGH_LR_FOR_ADAM
        and not trains_classifier(cfg.method)
    ):
        log.warning("optimizer.lr gives a learning rate of %g, very high for Adam.", lr)
    _warn_of_partial_batches(run)
    _warn_of_values(run.plan)
    if not cfg.backbone.weights:
        _warn_of_unused_initialisation(run)
    if warmup_is_too_long(cfg, run.length):
        log.warning(
            f"scheduler.warmup_epochs={cfg.scheduler.warmup_epochs:g} would last the whole run, so "
            f"the warmup takes {warmup_steps(cfg, run.length)} steps."
        )
    if _draws_unkeyed_numbers(run.model):
        log.warning(
            f"{cfg.backbone.name} draws random numbers that solo cannot tie to a sample (see "
            "backbone.kwargs), so the result depends on the number of devices."
        )


def _warn_of_unused_initialisation(run: Run) -> None:
    is_ours = not isinstance(run.plan.spec, OwnSpec)
    layers = list(run.model.backbone.modules()) if is_ours else []
    if not any(hasattr(layer, "zero_init_last") for layer in layers):
        need = "a network with timm's residual blocks, built by its name"
        report_if_stated(run.plan.asked, "backbone.zero_init_residual", need)
    first = next((layer for layer in layers if isinstance(layer, torch.nn.Conv2d)), None)
    if first is None or first.weight.requires_grad:  # a whitening layer is frozen
        need = "a CNN with BatchNorm and 16 or more first filters, on grey or colour images"
        report_if_stated(run.plan.asked, "backbone.whitening_layer", need)


def _warn_of_values(plan: Plan) -> None:
    data = plan.cfg.data
    if data.value_range and plan.asked.data.value_range == AUTO:
        log.warning(
            f"The images have over 8 bits, so values from {data.value_range[0]:g} to "
            f"{data.value_range[1]:g} are read as black to white, as the starting weights need. "
            "data.value_range sets another range."
        )
    elif not data.value_range and is_off_scale(plan.stats, data.mean, data.std):
        log.warning(
            f"The images have the mean {plan.stats.mean} and the standard deviation "
            f"{plan.stats.std}, far from the {data.mean} and {data.std} that normalise them. Set "
            "data.value_range=[LOW,HIGH], or data.mean and data.std."
        )


def _warn_of_partial_batches(run: Run) -> None:
    """Where a loss or a BatchNorm sees less than the global batch."""
    cfg = run.cfg
    model = run.model
    batch = run.length.global_batch_size
    accumulated = cfg.accumulate_grad_batches
    normalises = _normalises(model)
    if accumulated > 1 and (model.needs.compares_samples or normalises):
        what = "negatives come from" if model.needs.compares_samples else "BatchNorm sees"
        log.warning(
            f"With accumulate_grad_batches={accumulated}, {cfg.method}'s {what} "
            f"{batch // accumulated} images at a time, not the whole batch of {batch}. "
            "optimizer.micro_batch_size saves memory and keeps the whole batch in the loss."
        )
    chunk = cfg.optimizer.micro_batch_size
    if chunk and chunk < run.local_batch_size and _normalises(model.backbone):
        log.warning(
            f"With optimizer.micro_batch_size={chunk} the backbone's BatchNorm sees one chunk at a "
            "time, so the result differs from the whole batch's and depends on the number of "
            "devices."
        )
    if normalises and not cfg.sync_batchnorm and run.layout.world_size > 1:
        log.warning("With sync_batchnorm=false the result depends on the number of devices.")


@torch.no_grad()
def _draws_unkeyed_numbers(model: BaseMethod) -> bool:
    net = model.backbone
    norms = [layer for layer in batch_norms(net) if layer.training]
    with torch.random.fork_rng([]), keyed(drop_layers(net), torch.zeros(1).long()):
        for layer in norms:
            layer.eval()
        before = torch.get_rng_state()
        adapter_for(net).features(torch.zeros(1, len(model.spec.mean), *model.spec.input_shape))
        for layer in norms:
            layer.train()
        return not torch.equal(before, torch.get_rng_state())
