"""Settings that make a run faster and change its result by rounding at most."""

import contextlib
import importlib.util
import logging
import os
import shutil
from collections.abc import Iterator

import torch
from torch import nn

from solo import machine, signals
from solo.backbones.encoder import blocks
from solo.config.fields import AUTO
from solo.errors import ConfigError, log
from solo.methods import BaseMethod
from solo.nn.batchnorm import batch_norms
from solo.train.plan import Plan

# Compiling takes a minute or two and saves a tenth to a third of each step. It pays once a run's
# work, in pixels × parameters of the backbone, is about half an hour's on one device.
_WORTH_COMPILING = {"cpu": 2e15, "cuda": 5e17}


def wants_compiling(plan: Plan) -> bool:
    """It depends on the whole run's length, so a resumed run decides as it did before."""
    cfg, layout, device = plan.cfg, plan.layout, torch.device(plan.layout.device).type
    if cfg.compile == AUTO:
        pixels = sum(view.count * int(view.crop_size) ** 2 for view in cfg.augmentations)
        images = plan.length.total_steps * plan.length.global_batch_size / layout.world_size
        work = images * pixels * sum(p.numel() for p in plan.model.backbone.parameters())
        # Each of these cuts the graph into pieces too small to gain anything.
        synced = layout.world_size > 1 and cfg.sync_batchnorm and batch_norms(plan.model.backbone)
        recomputes = cfg.backbone.grad_checkpointing or cfg.optimizer.micro_batch_size
        if work < _WORTH_COMPILING[device] or synced or recomputes or cfg.strategy == "fsdp":
            return False
    if cfg.compile and (missing := _missing_tool(device)):
        if cfg.compile != AUTO:
            raise ConfigError(f"compile is true, but {missing} is not installed.")
        log.warning("Training without torch.compile, since %s is not installed.", missing)
        return False
    return bool(cfg.compile)


def _missing_tool(device: str) -> str | None:
    if device == "cuda" and not importlib.util.find_spec("triton"):
        return "Triton"
    variable, names = ("CC", ("gcc", "clang")) if device == "cuda" else ("CXX", ("g++", "clang++"))
    wanted = [os.environ[variable]] if variable in os.environ else names
    return None if any(map(shutil.which, wanted)) else f"a compiler ({wanted[0]})"


def compile_networks(model: BaseMethod) -> None:
    """The backbone, heads and teachers, in place: one static graph for each size of view.

    Methods that read patches enter a network at its blocks; with masks, the lengths may vary.
    """
    masked = model.needs.vit
    for name, child in model.named_children():
        if name != "classifier" and any(True for _ in child.parameters()):
            for part in _trunk(child) if masked or model.needs.frozen_teacher else [child]:
                part.compile(dynamic=None if masked else False)


def _trunk(net: nn.Module) -> list[nn.Module]:
    stack = getattr(net, "blocks", None)
    return [stack] if isinstance(stack, nn.Sequential) else blocks(net) or [net]


def _in_one_line(record: logging.LogRecord) -> bool:
    """torch reports a failure with all the compiler's output, which is thousands of lines."""
    failed = record.getMessage().startswith("WON'T CONVERT")
    if failed and not signals.received():
        log.warning("torch.compile failed on a part, which runs without. compile=true shows why.")
    return not failed


@contextlib.contextmanager
def _compiling(required: bool) -> Iterator[None]:
    """A part that fails to compile runs as it is, unless `required`.

    A stopping signal ends the compiler too, so after one no part is required: the step must
    finish to be saved.
    """

    @torch.compiler.disable  # a handler can run inside a compiled part
    def forgive(_: int) -> None:
        torch._dynamo.config.suppress_errors = True

    reporter = logging.getLogger("torch._dynamo.convert_frame")
    with contextlib.ExitStack() as stack:
        # All heads share the code of nn.Sequential, and so its count of graphs.
        stack.enter_context(
            torch._dynamo.config.patch(recompile_limit=64, suppress_errors=not required)
        )
        # Left until the backward pass, a failure would have nothing to fall back on.
        stack.enter_context(torch._functorch.config.patch(force_non_lazy_backward_lowering=True))
        stack.enter_context(signals.listening(forgive))
        reporter.addFilter(_in_one_line)
        stack.callback(reporter.removeFilter, _in_one_line)
        yield


def _unfuse_attention(model: nn.Module) -> None:
    """Without AMX, torch's fused bf16 attention is several times slower than plain products."""
    for module in model.modules():
        if vars(module).get("fused_attn"):
            vars(module)["fused_attn"] = False


@contextlib.contextmanager
def tuned(plan: Plan) -> Iterator[None]:
    cfg, model = plan.cfg, plan.model
    with contextlib.ExitStack() as stack:
        if plan.layout.gpus:
            # Views are channels-last anyway. cuDNN wants the weights so too; FSDP cannot have that.
            if not cfg.performance.disable_channel_last and cfg.strategy != "fsdp":
                nn.Module.to(model, memory_format=torch.channels_last)
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high")  # TF32
        else:
            machine.keep_freed_memory()
            if cfg.precision == "bf16-mixed" and not machine.has_amx():
                _unfuse_attention(model)
        if wants_compiling(plan):
            compile_networks(model)
            stack.enter_context(_compiling(required=cfg.compile != AUTO))
        yield
