"""All that happens around an optimizer step, in our trainer, the user's Trainer or a plain loop."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self, TypeVar

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from solo import distributed, schedules
from solo.backbones.families import adapter_for
from solo.backbones.spec import MASK_TOKEN
from solo.config.auto import Length
from solo.config.checks import global_batch_size
from solo.config.registry import Declaration
from solo.errors import SoloError, log
from solo.methods.per_step import StepValues
from solo.nn import teacher
from solo.optim import state as optimizer_state
from solo.optim.clipping import clip
from solo.optim.muon import stacked_matrices
from solo.optim.plateau import Plateau
from solo.optim.setup import (
    PROBE,
    Trained,
    beit_layer_factors,
    build_optimizer,
    frozen_steps,
    is_bias_like,
    is_token_like,
    layer_factors,
    peak_rate,
    rate_at,
    set_for_step,
)
from solo.plan.resolve import UNKNOWN_STEPS, Plan

M = TypeVar("M", bound=nn.Module)


class StepCounter(nn.Module):
    """The number of finished optimizer steps: an int on the host that the state dict carries."""

    step = 0

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.step)

    def set_extra_state(self, state: Tensor) -> None:
        self.step = int(state)


class Stepping(LightningModule, Declaration):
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
    online_probe = True  # `classifier` only watches. If not, it is the head that the loss trains.

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._follow(plan)
        self.length_is_final = False
        self.clock = StepCounter()
        self.plateau = Plateau() if plan.cfg.scheduler.name == "reduce" else None
        self.step_values: StepValues = {}  # of the `per_step` methods, while a step runs
        self.rate = 0.0  # the last step's learning rate, before any module's own factor
        self._teachers: list[tuple[nn.Module, nn.Module]] = []
        self._frozen: list[tuple[nn.Module, float, float]] = []
        self._paused: dict[nn.Module, tuple[float, float]] = {}
        self._in_eval_mode: list[nn.Module] = []
        self._parts_begun = 0  # accumulation steps of the current optimizer step
        self._rate_factors: dict[nn.Module, tuple[float, bool]] = {}
        self._stateful: list[Any] = []  # modules with a `finish_step`, such as queues
        self._clip_each = 0.0
        self._optimizer: torch.optim.Optimizer | None = None
        self._ready = False  # `before_step` has run
        self._stepped = False  # the optimizer has run
        self._version_seen: int | None = None
        self.register_load_state_dict_post_hook(_forget_version)

    def _follow(self, plan: Plan) -> None:
        self.plan = plan
        self.cfg = plan.cfg
        self.length = plan.length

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

    def pause(self, module: nn.Module, epochs: float, share: float = 1.0) -> None:
        """Like `freeze`, but by a learning rate of 0: the optimizer still tracks the gradients."""
        self._paused[module] = (epochs, share)

    def scale_rate(self, module: nn.Module, factor: float = 1.0, scheduled: bool = True) -> None:
        """Train `module` at `factor` times the scheduled learning rate, or times its peak."""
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
        ranks = distributed.world_size()
        parts = self.cfg.accumulate_grad_batches
        share = max(self._parts_begun - 1, 0) % parts * ranks + distributed.rank()
        return share * size + np.arange(size), parts * ranks * size

    def tau_at(self, step: int) -> float:
        """The EMA teacher's momentum in the update that ends `step`."""
        momentum = self.cfg.momentum
        assert momentum, "this method has no EMA teacher"
        if momentum.schedule == "constant":
            return momentum.base_tau
        schedule = schedules.linear if momentum.schedule == "linear" else schedules.cosine
        return schedule(momentum.base_tau, momentum.final_tau, step, self.length.total_steps)

    # For Fabric and plain loops.

    def prepare(
        self, total_steps: int | None = None, steps_per_epoch: int | None = None
    ) -> torch.optim.Optimizer:
        """Set the length of the schedules and return the optimizer. Call it after the processes
        have started. `total_steps` defaults to the config's, and an epoch to the whole run."""
        cfg = self.plan.asked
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
        if self.length.total_steps == UNKNOWN_STEPS or not (
            self._optimizer or self.length_is_final
        ):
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
        """Fit the schedules to `length`. Unless it is `final`, only its batch size is known."""
        self._follow(self.plan.for_length(length, type(self)))
        self.length_is_final = final

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if not self.length_is_final:
            batch = global_batch_size(self.plan.asked, distributed.world_size())
            self.set_length(replace(self.length, global_batch_size=batch), final=False)
        trainer = self._trainer
        scaler = trainer is None or getattr(trainer.precision_plugin, "scaler", None) is not None
        self._optimizer = build_optimizer(self._trained(), self.cfg, self.length, scaler)
        self._set_rates()
        self._optimizer.register_step_post_hook(self._note_step)
        self._optimizer.register_load_state_dict_pre_hook(self._match_optimizer_state)
        return self._optimizer

    def _trained(self) -> list[Trained]:
        adapter = adapter_for(self.backbone)
        decay = self.cfg.optimizer.layer_decay
        layers = layer_factors(self.backbone, decay, adapter.layers()) if decay else {}
        if layers and len(set(adapter.layers().values())) == 1:
            log.warning("optimizer.layer_decay has no effect: the backbone has only one layer.")
        if decay and self.cfg.optimizer.layer_decay_style == "beit":
            layers = beit_layer_factors(layers, decay, adapter.blocks())
            if hasattr(self, MASK_TOKEN):
                layers[getattr(self, MASK_TOKEN)] = min(layers.values())
        paused = {p: span for module, span in self._paused.items() for p in module.parameters()}
        rates = {param: (factor, True) for param, factor in layers.items()}
        for module, (factor, scheduled) in self._rate_factors.items():
            rates |= {p: (factor * layers.get(p, 1), scheduled) for p in module.parameters()}
        no_decay = adapter.no_weight_decay()
        stacked = stacked_matrices(self) if self.cfg.optimizer.name == "muon" else {}
        trained = []
        for name, param in self.named_parameters():
            if param.requires_grad:
                factor, scheduled = rates.get(param, (1.0, True))
                in_probe = self._in_online_probe(name)
                if name.startswith("backbone."):
                    bias_like = name.removeprefix("backbone.") in no_decay
                else:
                    bias_like = is_bias_like(name, param)
                if is_token_like(name, param):
                    bias_like = bias_like and not self.cfg.optimizer.decay_tokens
                elif not in_probe:
                    factor *= self.cfg.optimizer.bias_lr_factor
                exempt = self.cfg.optimizer.exclude_bias_n_norm_wd and bias_like
                decays = not (exempt or in_probe)
                pause = paused.get(param, (0.0, 0.0))
                matrices = 0 if name.startswith(f"{PROBE}.") else stacked.get(param, 0)
                entry = Trained(name, param, factor, scheduled, decays, in_probe, pause, matrices)
                trained.append(entry)
        return trained

    def _match_optimizer_state(
        self, optimizer: torch.optim.Optimizer, state: optimizer_state.State
    ) -> optimizer_state.State:
        named = self.name_optimizer_state(state, dict(self.named_parameters()))
        return optimizer_state.matched_by_name(optimizer, named)

    def name_optimizer_state(
        self, state: optimizer_state.State, saved_order: Iterable[str]
    ) -> optimizer_state.State:
        """`state` with the names of its parameters, which release 0.1.0 did not store.

        `saved_order` holds the keys of the state dict that was saved with it.
        """
        if optimizer_state.has_names(state):
            return state
        trained = {entry.name: entry for entry in self._trained()}

        def released_group(name: str) -> tuple[str, bool, float, bool]:
            """That release's rule, which stays as it is whatever `_trained` comes to do."""
            entry = trained[name]
            suffixes = ("_token", "pos_embed", "weight_g", "bias_table")
            bias_like = entry.param.ndim <= 1 or name.endswith(suffixes)
            exempt = entry.in_probe or (self.cfg.optimizer.exclude_bias_n_norm_wd and bias_like)
            return entry.module, exempt, entry.rate_factor, entry.scheduled

        names = [name for name in saved_order if name in trained]
        return optimizer_state.with_names(state, names, released_group)

    def _set_rates(self) -> None:
        if self._optimizer:
            factor = self.plateau.factor if self.plateau else 1
            peak = peak_rate(self.cfg, self.length)
            self.rate = factor * rate_at(self.step, peak, self.cfg, self.length)
            set_for_step(self._optimizer, self.step, self.cfg, self.length, factor)

    def _begin_part(self) -> None:
        """At the start of each `training_step`."""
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

    def _advance(self) -> None:
        for part in self._stateful:
            part.finish_step()
        self.step_finished()
        self.clock.step += 1
        self._parts_begun = 0
        self._ready = False
        self._stepped = False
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
        return [p for name, p in self.named_parameters() if not self._in_online_probe(name)]

    def _in_online_probe(self, name: str) -> bool:
        return self.online_probe and name.startswith(f"{PROBE}.")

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
