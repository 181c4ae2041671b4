"""The one place where a config's `auto` keys get their values."""

import copy
from dataclasses import dataclass, replace

import torch
from torch import nn

from solo import distributed, machine, rng, storage
from solo.backbones.build import build_backbone, feature_width
from solo.backbones.configured import read_configured, spec_for
from solo.backbones.own import own_network
from solo.backbones.spec import BackboneSpec, OwnSpec, Stored
from solo.config import supervised
from solo.config.auto import (
    SMALLEST_VIEW,
    UNKNOWN_STEPS,
    UNSEEN,
    DatasetStats,
    RunLength,
    default_executor,
    patch_size,
    run_length,
)
from solo.config.checks import global_batch_size
from solo.config.fields import AUTO, Options
from solo.config.schema import FINETUNE, Config, Momentum, ResolvedConfig, frozen
from solo.config.tasks import trains_classifier
from solo.errors import log
from solo.nn.batchnorm import batch_norms
from solo.plan.finetuning import fit_learning_rates, fit_to_targets
from solo.plan.rules import WIDE, fit_to_images, fit_to_length

_BATCHES_TO_LEARN = 50  # after which BatchNorm's running statistics have forgotten their start


@dataclass(frozen=True)
class Hardware:
    """Where a run of our own trainer takes place."""

    device: str  # of this rank
    world_size: int
    asks_all_ranks: bool = False  # whether they all resolve at once, on GPUs that may differ


@dataclass(frozen=True)
class BackboneTraits:
    """What the automatic learning rate depends on."""

    batch_norm: bool = False  # that normalises each batch; frozen layers do not count
    width: int = WIDE


@dataclass(frozen=True)
class Plan:
    """All that is decided before the first step. Nothing changes it once the model is built."""

    asked: Config  # as the user gave it, with its `auto`s
    cfg: ResolvedConfig
    spec: BackboneSpec
    length: RunLength
    stats: DatasetStats
    traits: BackboneTraits
    hardware: Hardware | None  # None for a user's own loop

    def own_length(self, accumulation_steps: int) -> RunLength:
        """What is known of the length of a user's own loop, once its processes have started."""
        return _own_length(replace(self.asked, accumulate_grad_batches=accumulation_steps))

    def config_for(self, length: RunLength) -> ResolvedConfig:
        """`cfg`, with the `auto` keys that depend on the length fitted to a user's own loop."""
        if self.hardware:
            return self.cfg
        cfg: Config = copy.deepcopy(self.cfg)
        cfg.optimizer = copy.deepcopy(self.asked.optimizer)
        cfg.accumulate_grad_batches = length.accumulation_steps
        if cfg.momentum:
            cfg.momentum = copy.deepcopy(self.asked.momentum) or Momentum()
        return frozen(fit_to_length(cfg, length, self.traits.batch_norm, self.traits.width))

    def with_ema_teacher(self, present: bool) -> "Plan":
        """The plan with or without a `momentum` block, as the built model turned out to need."""
        cfg: Config = copy.deepcopy(self.cfg)
        cfg.momentum = Momentum() if present else None
        cfg = fit_to_length(cfg, self.length, self.traits.batch_norm, self.traits.width)
        cfg.optimizer = copy.deepcopy(self.cfg.optimizer)
        return replace(self, cfg=frozen(cfg))


def resolve(
    asked: Config,
    stats: DatasetStats,
    start: Stored | None = None,
    hardware: Hardware | None = None,
    backbone: nn.Module | None = None,
) -> Plan:
    """Give every `auto` key of `asked` its value.

    A stopped run is resolved from the settings that it stored, which hold no `auto`.

    Args:
        stats: about the training images.
        start: the weights that `backbone.weights` names.
        hardware: None for a user's own loop, which decides its own length and precision.
        backbone: the caller's own network, in place of the one that the config names.
    """
    own = own_network(asked.backbone.name if backbone is None else backbone)
    patch = own.patch_size(asked.backbone.kwargs) if own else None
    cfg = resolve_views(asked, stats, start, patch)
    spec = spec_for(frozen(cfg), start, own)
    if backbone is not None:
        cfg.backbone.kwargs = Options(spec.kwargs)
    spec = replace(spec, eight_bit=spec.eight_bit and stats is not UNSEEN and not stats.deep)
    cfg.backbone.name = spec.architecture
    cfg.backbone.stem = spec.stem
    if cfg.backbone.freeze_batchnorm == AUTO:
        cfg.backbone.freeze_batchnorm = _continues_statistics(cfg, spec, start)
    if hardware:
        _make_paths_absolute(cfg)
        _fit_to_hardware(cfg, hardware)
        if trains_classifier(cfg.method):
            supervised.fit_batch_size(cfg, stats.num_images, hardware.world_size)
        length = run_length(cfg, stats.num_images, hardware.world_size)
    else:
        length = _own_length(cfg)
        cfg.precision = "32-true" if cfg.precision == AUTO else cfg.precision
        cfg.data.executor = "workers" if cfg.data.executor == AUTO else cfg.data.executor
    needs_traits = AUTO in (cfg.optimizer.lr, cfg.method_kwargs.get("head_lr"))
    traits = _traits(spec, cfg) if needs_traits else BackboneTraits()
    if cfg.method == FINETUNE:  # a user's own network is taken to be pretrained
        is_pretrained = start is not None or own is not None
        batch = length.global_batch_size
        fit_learning_rates(cfg, batch, stats.num_images, is_pretrained, traits.batch_norm)
    cfg = fit_to_length(cfg, length, traits.batch_norm, traits.width)
    if not hardware:  # the loop's number of processes is not known yet
        cfg.optimizer.batch_size = asked.optimizer.batch_size
        cfg.optimizer.global_batch_size = asked.optimizer.global_batch_size
    return Plan(copy.deepcopy(asked), frozen(cfg), spec, length, stats, traits, hardware)


def _own_length(cfg: Config) -> RunLength:
    batch = global_batch_size(cfg, distributed.world_size())
    total_steps = cfg.max_steps or UNKNOWN_STEPS
    return RunLength(batch, UNKNOWN_STEPS, total_steps, cfg.accumulate_grad_batches)


def resolve_views(
    asked: Config,
    stats: DatasetStats,
    start: Stored | None,
    patch: int | None = None,
) -> Config:
    """The first stage of `resolve`: a copy of `asked` with its views and normalisation.

    Starting weights bring their own input size and normalisation. `patch` is the patch size of a
    user's own ViT.
    """
    if start is None:
        if asked.method == FINETUNE:
            named = patch or patch_size(asked.backbone.name, asked.backbone.kwargs)
            asked = fit_to_targets(asked, stats, (SMALLEST_VIEW, SMALLEST_VIEW), named)
        return fit_to_images(asked, stats, patch=patch)
    spec = start.spec
    if _channels(asked, stats, spec) == len(spec.mean):
        stats = replace(stats, mean=spec.mean, std=spec.std)
        asked = _with_value_range_of(spec, asked, stats)
    patch = patch or patch_size(spec.architecture, spec.kwargs)
    if asked.method == FINETUNE:
        asked = fit_to_targets(asked, stats, spec.input_shape, patch)
    return fit_to_images(asked, stats, spec.input_shape, patch)


def _with_value_range_of(spec: BackboneSpec, asked: Config, stats: DatasetStats) -> Config:
    """The weights' normalisation is for their own value range, or else for 8-bit images."""
    cfg = copy.deepcopy(asked)
    if cfg.data.value_range == AUTO and cfg.data.mean in (AUTO, spec.mean):
        found = stats.value_range if spec.eight_bit else spec.value_range
        cfg.data.value_range = (found[0], found[1]) if found else None
    if cfg.data.nodata == AUTO and not spec.eight_bit:
        cfg.data.nodata = spec.nodata
    return cfg


def resolve_for_loading(asked: Config, stats: DatasetStats) -> ResolvedConfig:
    """A config that is resolved as far as making batches needs it, apart from any run."""
    start = read_configured(asked) if asked.backbone.weights else None
    return frozen(resolve_views(asked, stats, start))


def _channels(asked: Config, stats: DatasetStats, spec: BackboneSpec) -> int:
    if asked.data.channels != AUTO:
        return int(asked.data.channels)
    # Grey and colour images both show as three channels, and can be read as one.
    read_as_grey = len(stats.mean) == 3 and len(spec.mean) == 1
    return len(spec.mean) if read_as_grey or stats is UNSEEN else len(stats.mean)


def _make_paths_absolute(cfg: Config) -> None:
    """So that the stored config means the same from any working directory."""
    for key in ("train_path", "val_path"):
        paths = getattr(cfg.data, key)
        if isinstance(paths, list):
            setattr(cfg.data, key, [storage.absolute(path) for path in paths])
        elif paths:
            setattr(cfg.data, key, storage.absolute(paths))
    if cfg.data.root:
        cfg.data.root = storage.absolute(cfg.data.root)
    if cfg.fork_from:
        cfg.fork_from = storage.absolute(cfg.fork_from)
    if cfg.backbone.weights:
        cfg.backbone.weights = _path_or_hub_name(cfg.backbone.weights)
    if cfg.method_class.needs.frozen_teacher:
        cfg.method_kwargs.teacher = _path_or_hub_name(cfg.method_kwargs.teacher)


def _path_or_hub_name(model: str) -> str:
    return storage.absolute(model) if storage.exists(model) else model


def _fit_to_hardware(cfg: Config, hardware: Hardware) -> None:
    on_gpu = hardware.device != "cpu"
    # A dry run may describe a GPU that this machine lacks. It is taken to be a recent one.
    bf16 = (on_gpu and not torch.cuda.is_available()) or machine.has_bf16(hardware.device)
    if cfg.precision == AUTO and hardware.asks_all_ranks:
        bf16 = all(distributed.gather_objects(bf16))
    if cfg.precision == AUTO and bf16:
        cfg.precision = "bf16-mixed"
    elif cfg.precision == AUTO:
        cfg.precision = "16-mixed" if on_gpu else "32-true"
    elif cfg.precision == "bf16-mixed" and not bf16:
        log.warning(
            "This device has no bf16 instructions, so precision=bf16-mixed is emulated and several "
            "times slower. precision=auto picks what the hardware is good at."
        )
    elif cfg.precision == "16-mixed" and not on_gpu:
        log.warning("precision=16-mixed is very slow on most CPUs. precision=auto is faster.")
    if cfg.data.executor == AUTO:
        cfg.data.executor = default_executor(cfg, on_gpu)


def _continues_statistics(cfg: Config, spec: BackboneSpec, start: Stored | None) -> bool:
    """Whether pretraining starts from a backbone whose BatchNorm has learned its statistics.

    Those of other images move every later layer's input, within a few steps and long before the
    weights could follow.
    """
    if trains_classifier(cfg.method):
        return False
    if start is not None:
        return any(name.endswith("running_var") for name in start.weights)
    if not isinstance(spec, OwnSpec):
        return False
    with rng.seeded("traits"):
        return any(map(_has_learned, batch_norms(build_backbone(spec))))


def _has_learned(layer: nn.Module) -> bool:
    """A few forwards of a fresh network do not count. Older weights lack the count of theirs."""
    state = layer.state_dict()
    if "running_var" not in state or bool((state["running_var"] == 1).all()):
        return False
    return not 0 < int(state["num_batches_tracked"]) < _BATCHES_TO_LEARN


def _traits(spec: BackboneSpec, cfg: Config) -> BackboneTraits:
    with rng.seeded("traits"):  # leaves the caller's random numbers as they were
        backbone = build_backbone(spec)
    width = feature_width(backbone, spec, {spec.size})
    normalises = bool(batch_norms(backbone)) and not cfg.backbone.freeze_batchnorm
    return BackboneTraits(batch_norm=normalises, width=width)
