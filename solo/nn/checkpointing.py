"""Activation checkpointing (gradient checkpointing) whose second forward repeats the first."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from solo.nn.batchnorm import statistics_kept
from solo.nn.dropout import KeyedDrop, with_rows
from solo.nn.views import SyncedLayer, joined_views


class _AsInForward:
    """The context of a recomputation: the default dtype, drop masks and views that `module` has
    now, and running statistics that do not move again. A retained graph enters it many times."""

    def __init__(self, module: nn.Module) -> None:
        layers = list(module.modules())
        self.module = module
        self.drops = [layer for layer in layers if isinstance(layer, KeyedDrop)]
        self.rows = [layer.row for layer in self.drops]
        self.synced = [layer for layer in layers if isinstance(layer, SyncedLayer)]
        self.views = self.synced[0].views if self.synced else 1
        self.dtype = torch.get_default_dtype()  # Lightning sets it for the forward pass alone
        self.stack = contextlib.ExitStack()

    def __enter__(self) -> None:
        self.stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(self.dtype)
        self.stack.enter_context(with_rows(self.drops, self.rows))
        self.stack.enter_context(joined_views(self.synced, self.views))
        self.stack.enter_context(statistics_kept(self.module))

    def __exit__(self, *_: object) -> None:
        self.stack.close()


def checkpointed(module: nn.Module, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `run`, which uses `module`, and compute its activations again in the backward pass."""
    if not torch.is_grad_enabled():
        return run(*args, **kwargs)
    # Only the non-reentrant kind works with DDP and several forwards.
    if torch.compiler.is_compiling():  # a graph takes the masks as inputs, and has its effects once
        return checkpoint(run, *args, use_reentrant=False, **kwargs)
    return checkpoint(
        run,
        *args,
        use_reentrant=False,
        context_fn=lambda: (contextlib.nullcontext(), _AsInForward(module)),
        **kwargs,
    )


def checkpoint_block(block: nn.Module) -> None:
    """Make `block` keep only its input from now on. Its tensors keep their names.

    FSDP's hooks stay outside the checkpoint, and a `forward` that is compiled already inside it.
    """
    if getattr(block.forward, "func", None) is not checkpointed:
        vars(block)["forward"] = partial(checkpointed, block, block.forward)
