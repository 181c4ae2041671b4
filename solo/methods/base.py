"""The base of all methods: the backbone, the probe, validation and logging."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, Literal, TypeVar, overload

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from solo import checkpoints, distributed, rng
from solo.backbones.build import feature_width
from solo.backbones.configured import backbone_for, spec_for
from solo.backbones.encoder import Encoder
from solo.batch import NO_LABEL, Batch, Output
from solo.config import load_config, schema
from solo.config.convert import convert, plain
from solo.config.dialect import GUIDE
from solo.config.experiment import stored
from solo.config.fields import Width, known
from solo.config.load import ConfigSource
from solo.config.registry import METHODS, Declaration
from solo.data.dataset import assumed_facts, fit_to_data, is_fitted
from solo.errors import ConfigError, SoloError, log
from solo.eval.probe import Probe, tally
from solo.eval.steplog import StepLog
from solo.eval.validation import Validation
from solo.methods.stepping import Stepping
from solo.nn import sync_batchnorm
from solo.nn.dropout import key_dropout
from solo.nn.precision import no_cast_cache
from solo.nn.tokens import Tokens, is_vit

Method = TypeVar("Method", bound=type["BaseMethod"])
Views = Sequence[Tensor]
_SOLO_LEARN_HOOKS = (
    "learnable_params",
    "momentum_pairs",
    "add_and_assert_specific_cfg",
    "multicrop_forward",
)


def register(name: str) -> Callable[[Method], Method]:
    """Make a method available as `method: NAME`."""

    def add(cls: Method) -> Method:
        taken = METHODS.get(name, cls)
        if name == schema.LINEAR or (taken is not cls and taken.__module__.startswith("solo.")):
            raise ConfigError(f"@register: {name!r} is one of solo's methods. Pick another name.")
        METHODS[name], cls.method_name = cls, name
        return cls

    return add


class BaseMethod(Stepping, Declaration):
    """A method implements `build` and `compute_loss`, and declares `Config` and its `needs`."""

    method_name: str | None = None
    managed = False  # our trainer logs and fills the kNN bank itself

    unit_z = False  # whether `forward` gives `z` at unit length

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if hooks := [name for name in _SOLO_LEARN_HOOKS if hasattr(cls, name)]:
            raise SoloError(
                f"{cls.__name__} overrides {hooks[0]}, which only solo-learn calls. "
                f"Porting a method takes a few lines: see {GUIDE}."
            )

    def __init__(self, cfg: ConfigSource, backbone: nn.Module | None = None) -> None:
        cfg = self._own_config(cfg)
        super().__init__(cfg)
        self.spec = spec_for(cfg)
        self.options = convert(dict(cfg.method_kwargs), self.Config, "method_kwargs")
        cfg.backbone.name, cfg.backbone.stem = self.spec.architecture, self.spec.stem
        with rng.seeded(cfg.seed, "weights"):  # the same on every rank and in every layout
            self.backbone = backbone_for(cfg, self.spec) if backbone is None else backbone
            if self.needs.vit and not is_vit(self.backbone):
                raise ConfigError(
                    f"backbone.name: {cfg.method} needs a vision transformer such as vit_small, "
                    f"not {self.spec.architecture}."
                )
            key_dropout(self.backbone)
            sizes = {known(view.crop_size) for view in cfg.augmentations}
            self.features_dim = feature_width(self.backbone, self.spec, sizes)
            self._build_all()
        key_dropout(self)
        self.classifier = self._probe(cfg.data.num_classes) if cfg.data.num_classes else None
        if cfg.sync_batchnorm:
            sync_batchnorm(self)
        self._settle_momentum()
        for module in self._in_eval_mode:  # layers may have been replaced since
            module.eval()
        self._stateful = [module for module in self.modules() if hasattr(module, "finish_step")]
        if cfg.num_views > cfg.num_global_views and not self.needs.small_views:
            log.warning(
                "%s uses only the views as large as the first in augmentations.", cfg.method
            )
        self.step_log, self.validation = StepLog(), Validation(cfg.knn_eval, self.features_dim)
        self._encoders: list[Encoder] = []
        self._indexes: Tensor | None = None
        self._draws = self._validated = 0
        self._batch_checked = False

    @classmethod
    def _own_config(cls, source: ConfigSource) -> schema.Config:
        if isinstance(source, schema.Config):
            cfg = copy.deepcopy(source)
        elif cls.method_name == schema.LINEAR:
            cfg = load_config(source, linear=True)
        else:
            cfg = load_config(source, [f"method={cls.method_name}"] if cls.method_name else None)
        return cfg if is_fitted(cfg) else fit_to_data(cfg, assumed_facts(cfg))

    def _probe(self, classes: int) -> nn.Module:
        return Probe(self.features_dim, classes)

    def _build_all(self) -> None:
        self.build(self.options)

    def _settle_momentum(self) -> None:
        held = list(self.modules())
        if not all(any(teacher is module for module in held) for _, teacher in self._teachers):
            raise ConfigError("Keep what add_teacher returns in an attribute, or it is not saved.")
        if self.cfg.momentum and not self._teachers:
            log.warning("momentum is ignored, because %s has no teacher.", self.cfg.method)
        self.cfg.momentum = (self.cfg.momentum or schema.Momentum()) if self._teachers else None

    def build(self, cfg: Any) -> None:
        """Create the heads and teachers. `cfg` is this method's `Config`."""

    def width(self, asked: Width) -> int:
        """A head's width. `auto` is twice the backbone's: on a small one, the heads that papers
        size for a ResNet-50 cost more than the backbone and learn more slowly."""
        return 2 * self.features_dim if asked == "auto" else asked

    def compute_loss(self, batch: Batch) -> Output:
        raise NotImplementedError(f"{type(self).__name__} must implement compute_loss")

    @overload
    def encode(
        self, views: Views, net: nn.Module | None = None, masks: Views | None = None
    ) -> list[Tensor]: ...

    @overload
    def encode(
        self,
        views: Views,
        net: nn.Module | None = None,
        masks: Views | None = None,
        *,
        tokens: Literal[True],
        mask_token: Tensor | None = None,
    ) -> list[Tokens]: ...

    def encode(
        self,
        views: Views,
        net: nn.Module | None = None,
        masks: Views | None = None,
        tokens: bool = False,
        mask_token: Tensor | None = None,
    ) -> list[Any]:
        """The (B, D) features of each view, from the backbone or from `net`. With `tokens`, each
        view's `Tokens`, which add the features of the patches.

        Every call of a backbone goes through here, for the sake of keyed drop-path, chunks and
        activation checkpointing. For a ViT, `masks` holds for each view the (B, K) positions of
        the patches that it may see, or (B, L) booleans for those that `mask_token` replaces.
        """
        if isinstance(views, Tensor):
            raise TypeError("encode takes a list of views; for one, write encode([view])[0]")
        net = self.backbone if net is None else net
        encoder = next((e for e in self._encoders if e.net is net), None)
        if encoder is None:
            how = self.cfg.optimizer.micro_batch_size, self.cfg.backbone.grad_checkpointing
            self._encoders.append(encoder := Encoder(net, *how))
        if self.cfg.performance.disable_channel_last:
            views = [view.contiguous() for view in views]
        numbers = range(self._draws, self._draws + len(views))
        self._draws += len(views)
        keys = [rng.key(self.cfg.seed, "encode", self.step, n) for n in numbers]
        return encoder(views, keys, self._indexes, masks, tokens, mask_token)

    def uniform(self, images: Tensor, count: int) -> Tensor:
        """(B, count) fresh random numbers in [0, 1) that follow the step's samples to any rank."""
        if self._indexes is None:  # outside a training step
            return torch.rand(len(images), count, device=images.device)
        self._draws += 1
        key = rng.key(self.cfg.seed, "uniform", self.step, self._draws)
        return rng.uniform(rng.split(key, self._indexes), count)

    def project(self, feats: Tensor) -> dict[str, Tensor]:
        """What `forward` adds to the features: `z` from a projector, `p` from a predictor."""
        heads: Any = self
        out = {"z": heads.projector(feats)} if hasattr(self, "projector") else {}
        if out and hasattr(self, "predictor"):
            out["p"] = heads.predictor(out["z"])
        return out | {"z": F.normalize(out["z"], dim=1)} if self.unit_z else out

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """`feats`, the probe's `logits` where there are classes, and the heads' outputs."""
        with no_cast_cache():
            [feats] = self.encode([images])
            out = {"feats": feats} | self.project(feats)
            return out | {"logits": self.classifier(feats.detach())} if self.classifier else out

    def training_step(self, batch: Sequence[Any], batch_idx: int = 0) -> Tensor:
        """The loss to call backward on: the method's, and the probe's on detached features."""
        batch = Batch.of(batch)
        self._begin_part()
        self._check_batch_size(len(batch.indexes))
        self._indexes, self._draws = batch.indexes, 0
        try:
            with no_cast_cache():
                output = self.compute_loss(batch)
                loss, sums = self._with_probe(output, batch)
        finally:
            self._indexes = None
        self.step_log.add(self.step, output, sums)
        if not self.managed and self._current_fx_name == "training_step":
            self._serve_users_trainer(output, batch)
        return loss

    def _with_probe(self, output: Output, batch: Batch) -> tuple[Tensor, Tensor | None]:
        if self.classifier is None:
            return output.loss, None
        feats = [f.detach() for f in output.feats[: len(batch.global_views)]]
        targets = batch.targets.repeat(len(feats))
        sums = tally(self.classifier(torch.cat(feats)), targets)
        # Over all rows, labelled or not: a rank's own count of labels would differ by layout.
        return output.loss + sums[0] / len(targets), sums

    def _check_batch_size(self, local: int) -> None:
        seen = local * distributed.world_size() * self.cfg.accumulate_grad_batches
        if not self._batch_checked and self.length.global_batch_size not in (0, seen):
            log.warning(
                "The loader gives %d images a step, but the rate is scaled for the config's %d. "
                "Set optimizer.global_batch_size=%d.",
                *(seen, self.length.global_batch_size, seen),
            )
        self._batch_checked = True

    def _serve_users_trainer(self, output: Output, batch: Batch) -> None:
        trainer: Any = self.trainer
        if self.cfg.knn_eval.enabled and trainer.enable_validation:
            self.validation.add_to_bank(output.feats[0], batch.targets)
        due = (self.step + 1) % max(trainer.log_every_n_steps, 1) == 0
        if due or trainer.is_last_batch or self.step + 1 in (1, trainer.max_steps):
            self._log_reduced(self.step_log.reduce().metrics, on_step=True)

    def _log_reduced(self, metrics: dict[str, float], on_step: bool) -> None:
        """Every rank holds the same values already; syncing them only quietens Lightning."""
        for name, value in metrics.items():
            number = torch.tensor(value, dtype=torch.float64)
            shown = name in ("train_loss", "val_acc1")
            self.log(name, number, shown, on_step=on_step, batch_size=1, sync_dist=not on_step)

    def on_train_epoch_start(self) -> None:
        self.validation.bank.clear()

    def validation_step(self, batch: Sequence[Any], batch_idx: int = 0) -> None:
        """Takes `(images, targets)` or `(indexes, views, targets)`."""
        *_, images, targets = batch
        [feats] = self.encode([images if isinstance(images, Tensor) else images[0]])
        self._validate(feats, self._without_padding(targets))

    def _validate(self, feats: Tensor, targets: Tensor) -> None:
        self.validation.add(feats, self.classifier(feats) if self.classifier else None, targets)

    def _validated_metrics(self, like: Tensor) -> dict[str, float]:
        return self.validation.metrics(like)

    def bank_step(self, batch: Batch) -> None:
        """Add training images, seen as validation sees its own, to the kNN bank."""
        self.validation.add_to_bank(self.encode(batch.views)[0], batch.targets)

    def _without_padding(self, targets: Tensor) -> Tensor:
        """A DistributedSampler repeats samples until the ranks have equal shares."""
        loaders = self._trainer.val_dataloaders if self._trainer and not self.managed else None
        sampler: Any = getattr(
            loaders[0] if isinstance(loaders, list) else loaders, "sampler", None
        )
        if not isinstance(sampler, DistributedSampler):
            return targets
        data: Any = sampler.dataset
        own = math.ceil((len(data) - sampler.rank) / sampler.num_replicas) - self._validated
        self._validated += len(targets)
        return targets.masked_fill(
            torch.arange(len(targets), device=targets.device) >= own, NO_LABEL
        )

    def validation_metrics(self) -> dict[str, float]:
        """The metrics of what `validation_step` has seen since the last call, over all ranks."""
        self._validated = 0
        metrics = self._validated_metrics(distributed.local(next(self.parameters())))
        if self.plateau and self.step and "val_loss" in metrics:
            self.plateau.observe(metrics["val_loss"])
        return metrics

    def on_validation_epoch_end(self) -> None:
        self._log_reduced(self.validation_metrics(), on_step=False)

    def setup(self, stage: str) -> None:
        if self._trainer and self.cfg.sync_batchnorm:
            # Ours is in place. Lightning's would refuse the CPU and drop timm's activations.
            self._trainer.strategy._layer_sync = None  # type: ignore[attr-defined]

    @property
    def _ddp_params_and_buffers_to_ignore(self) -> list[str]:
        """DDP reads this. It would broadcast buffers in place before each forward, which breaks
        backward after two forwards through BatchNorm, and ours agree across ranks anyway."""
        return [name for name, _ in self.named_buffers()]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["format_version"] = checkpoints.FORMAT_VERSION
        checkpoint["released"] = "teacher" if self.needs.keeps_teacher else "student"
        checkpoint["backbone_spec"] = plain(asdict(self.spec))
        # Without `imports`: loading a checkpoint must never run code that it names.
        checkpoint["hyper_parameters"] = {"cfg": stored(self.cfg) | {"imports": []}}
