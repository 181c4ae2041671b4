"""All that happens around an optimizer step, in our trainer, the user's Trainer or a plain loop."""

import math
from dataclasses import replace
from typing import Any, Self, TypeVar

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from solo import distributed, schedules
from solo.config import Config
from solo.config.auto import Length, fit_to_length
from solo.config.checks import global_batch_size
from solo.config.fields import known
from solo.errors import SoloError, log
from solo.nn import teacher
from solo.nn.batchnorm import batch_norms
from solo.optim.clipping import clip
from solo.optim.plateau import Plateau
from solo.optim.setup import (
    PROBE,
    build_optimizer,
    frozen_steps,
    layer_factors,
    peak_rate,
    rate_at,
    set_for_step,
)

M = TypeVar("M", bound=nn.Module)

_UNKNOWN = 10**12  # the length of a run, until someone tells us


class StepCounter(nn.Module):
    """The number of finished optimizer steps: an int on the host that the state dict carries."""

    step = 0

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.step)

    def set_extra_state(self, state: Tensor) -> None:
        self.step = int(state)


class Stepping(LightningModule):
    """Owns the step counter, the optimizer, the schedules, teachers, freezing and clipping.

    A Trainer needs nothing more. Fabric and plain loops run no hooks, so they call:

        optimizer = model.prepare(total_steps, steps_per_epoch)
        for batch in batches:
            model.training_step(batch).backward()
            model.before_step()
            optimizer.step()
            model.after_step()
            optimizer.zero_grad()
    """

    backbone: nn.Module
    features_dim: int

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg = self._asked = cfg  # `cfg` gains its rates once the length of the run is known
        self.clock = StepCounter()
        self.length = Length(0, _UNKNOWN, cfg.max_steps or _UNKNOWN)
        self._teachers: list[tuple[nn.Module, nn.Module]] = []
        self._frozen: list[tuple[nn.Module, float, float]] = []
        self._in_eval_mode: list[nn.Module] = []
        self._parts_begun = 0  # of the current step
        self._rate_factors: dict[nn.Module, tuple[float, bool]] = {}
        self.plateau = Plateau() if cfg.scheduler.name == "reduce" else None
        self.rate = 0.0  # of the last step, before any module's own factor
        self._stateful: list[Any] = []  # modules with a `finish_step`, such as queues
        self._clip_each = 0.0
        self._optimizer: torch.optim.Optimizer | None = None
        self._length_given = self._ready = self._stepped = False
        self._version_seen: int | None = None
        self.register_load_state_dict_post_hook(_forget_version)

    # For a method's `build` and `compute_loss`.

    def add_teacher(self, student: M) -> M:
        """A copy of `student` that follows it after each step. Keep it in an attribute."""
        copy: Any = teacher.teacher_of(student)
        self._teachers.append((student, copy))
        return copy

    def add_frozen(self, module: M) -> M:
        """`module`, without gradients and always in eval mode. Keep it in an attribute."""
        self._in_eval_mode.append(module.requires_grad_(False).eval())
        return module

    def freeze(
        self, module: nn.Module | None = None, epochs: float = math.inf, share: float = 1.0
    ) -> Self:
        """Hold `module` still for the first `epochs`, and at most for `share` of the run.

        Without a module this is Lightning's `freeze`, which readies the whole model for inference.
        """
        if module is None:
            super().freeze()
        else:
            self._frozen.append((module, epochs, share))
        return self

    def scale_rate(self, module: nn.Module, factor: float = 1.0, scheduled: bool = True) -> None:
        """Train `module` at `factor` times the rate of the rest, or of its peak throughout."""
        self._rate_factors[module] = factor, scheduled

    def clip_each_gradient(self, max_norm: float) -> None:
        """Limit the norm of each parameter's gradient. 0 means no limit."""
        self._clip_each = max_norm

    def step_finished(self) -> None:
        """Override to move running state once for each optimizer step."""

    @property
    def step(self) -> int:
        """Optimizer steps finished so far."""
        return self.clock.step

    def steps_in(self, epochs: float = math.inf, share: float = 1.0) -> float:
        """The number of steps in `epochs`, but at most `share` of the run."""
        return min(epochs * self.length.steps_per_epoch, share * self.length.total_steps)

    def places_in_batch(self, size: int) -> tuple[np.ndarray, int]:
        """Where this rank's `size` samples stand in the step's global batch, and its length."""
        ranks, parts = distributed.world_size(), self.cfg.accumulate_grad_batches
        share = max(self._parts_begun - 1, 0) % parts * ranks + distributed.rank()
        return share * size + np.arange(size), parts * ranks * size

    def tau_at(self, step: int) -> float:
        """The teacher's momentum in the update that ends `step`."""
        momentum = known(self.cfg.momentum)
        start, end = known(momentum.base_tau), momentum.final_tau
        return schedules.cosine(start, end, step, self.length.total_steps)

    # For Fabric and plain loops.

    def prepare(
        self, total_steps: int | None = None, steps_per_epoch: int | None = None
    ) -> torch.optim.Optimizer:
        """Set the length of the schedules and return the optimizer. Call it after the processes
        have started. `total_steps` defaults to the config's, and an epoch to the whole run."""
        cfg = self._asked
        total = total_steps or cfg.max_steps or (steps_per_epoch or 0) * (cfg.max_epochs or 0)
        if not total:
            raise SoloError("prepare() needs total_steps or steps_per_epoch, for the schedules.")
        batch = global_batch_size(cfg, distributed.world_size())
        self.set_length(Length(batch, steps_per_epoch or total, total))
        return self.configure_optimizers()

    def before_step(self) -> None:
        """After the last backward of a step; with a GradScaler, after its `unscale_`."""
        self._set_rates()
        if self.step < frozen_steps(self.cfg, self.length):
            self.backbone.zero_grad(set_to_none=True)
        for module, epochs, share in self._frozen:
            if self.step < self.steps_in(epochs, share):
                # Without a gradient, weight decay and momentum leave a parameter alone too.
                module.zero_grad(set_to_none=True)
        if self._clip_each:
            clip(self._clipped(), self._clip_each, "each")
        if self.cfg.gradient_clip_val:
            clip(self._clipped(), self.cfg.gradient_clip_val, self.cfg.gradient_clip_algorithm)
        self._ready = True

    def after_step(self) -> None:
        """After the optimizer's step, even one that a GradScaler skipped."""
        if not self._ready:
            raise SoloError("Call model.before_step() between backward() and optimizer.step().")
        if self.length.total_steps == _UNKNOWN or not self.length.global_batch_size:
            raise SoloError("Call model.prepare(total_steps) first: the schedules need a length.")
        if self.step == self.length.total_steps:
            log.warning(
                "The schedules end at step %d, but training goes on at their last values. Set "
                "max_steps in the config to the length of the run.",
                self.step,
            )
        if self._teachers and self._student_moved():
            teacher.follow(self._teachers, self.tau_at(self.step))
        self._advance()

    # The rest serves Lightning and our trainer.

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._in_eval_mode:
            module.eval()
        return self

    def set_length(self, length: Length, final: bool = True) -> None:
        normalised = bool(batch_norms(self.backbone))
        self.cfg = fit_to_length(self._asked, length, normalised, self.features_dim)
        self.length, self._length_given = length, final

    def configure_optimizers(self) -> torch.optim.Optimizer:
        trainer = self._trainer
        if not self._length_given:
            if trainer:
                parts = trainer.accumulate_grad_batches
                self._asked = replace(self._asked, accumulate_grad_batches=parts)
            batch = global_batch_size(self._asked, distributed.world_size())
            # The Trainer's length comes at the first step. Asking for it now would build the
            # loader early, before a stateful one has been restored.
            self.set_length(replace(self.length, global_batch_size=batch), final=False)
        scaler = trainer is None or getattr(trainer.precision_plugin, "scaler", None) is not None
        decay = self.cfg.optimizer.layer_decay
        layers = layer_factors(self.backbone, decay) if decay else {}
        rates = {p: (factor, True) for p, factor in layers.items()}
        for module, (factor, scheduled) in self._rate_factors.items():
            rates |= {p: (factor * layers.get(p, 1), scheduled) for p in module.parameters()}
        named = self.named_parameters()
        learnable = ((name, p, *rates.get(p, (1.0, True))) for name, p in named if p.requires_grad)
        self._optimizer = build_optimizer(learnable, self.cfg, self.length, scaler)
        self._set_rates()
        self._optimizer.register_step_post_hook(self._note_step)
        return self._optimizer

    def _set_rates(self) -> None:
        if self._optimizer:
            cfg, length, factor = self.cfg, self.length, self.plateau.factor if self.plateau else 1
            self.rate = factor * rate_at(self.step, peak_rate(cfg, length), cfg, length)
            set_for_step(self._optimizer, self.step, cfg, length, factor)

    def _begin_part(self) -> None:
        """At the start of each `training_step`."""
        if self._trainer and not self._length_given:
            self._take_trainers_length()
        if self._student_moved():
            if self._teachers or self._optimizer:
                behind = "the teacher and the schedules" if self._teachers else "the schedules"
                raise SoloError(
                    f"The weights were updated, but {behind} stayed behind. Call "
                    "model.before_step() before optimizer.step(), and model.after_step() after it."
                )
            self._advance()
        self._parts_begun += 1
        self._version_seen = None if self._optimizer else self._weights_version()

    def _take_trainers_length(self) -> None:
        trainer, cfg = self.trainer, self._asked
        per_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
        per_epoch = math.ceil(per_epoch) if math.isfinite(per_epoch) else math.inf
        limits = (trainer.max_steps, (trainer.max_epochs or -1) * per_epoch)
        total = cfg.max_steps or min((limit for limit in limits if limit > 0), default=math.inf)
        if not math.isfinite(total):
            raise SoloError("The schedules need a length: set max_steps in the config or Trainer.")
        batch = global_batch_size(cfg, distributed.world_size())
        self.set_length(
            Length(batch, int(per_epoch if per_epoch < math.inf else total), int(total))
        )

    def _advance(self) -> None:
        for part in self._stateful:
            part.finish_step()
        self.step_finished()
        self.clock.step += 1
        self._parts_begun = 0
        self._ready = self._stepped = False
        self._version_seen = None

    def _note_step(self, *_: Any) -> None:
        self._stepped = True

    def _student_moved(self) -> bool:
        if self._optimizer:
            return self._stepped
        return self._version_seen not in (None, self._weights_version())  # the user's optimizer

    def _weights_version(self) -> int:
        return sum(p._version for p in self.parameters() if p.requires_grad)

    def _clipped(self) -> list[Tensor]:
        """All but the probe, whose gradient would carry the labels into the size of a step."""
        return [p for name, p in self.named_parameters() if not name.startswith(f"{PROBE}.")]

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.before_step()

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        if gradient_clip_val:
            algorithm = "value" if gradient_clip_algorithm == "value" else "norm"
            clip(self._clipped(), gradient_clip_val, algorithm)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self.after_step()


def _forget_version(module: Stepping, _: Any) -> None:
    module._version_seen = None
