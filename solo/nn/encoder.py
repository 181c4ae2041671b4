"""Running a backbone on a step's views: random keys, chunks and activation checkpointing."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from solo import rng
from solo.nn.batchnorm import batch_norms, statistics_kept
from solo.nn.dropout import drop_layers, keyed
from solo.nn.vit import pooled_of, tokens_of


def blocks(net: nn.Module) -> list[nn.Module]:
    """The repeated parts of a backbone: the composite members of its outermost containers."""
    found = []
    for child in net.children():
        in_container = isinstance(net, nn.Sequential | nn.ModuleList)
        is_container = isinstance(child, nn.Sequential | nn.ModuleList)
        if in_container and not is_container and any(child.children()):
            found += [child] if any(True for _ in child.parameters()) else []
        else:
            found += blocks(child)
    return found


class Encoder:
    """How one network is run. It holds no parameters of its own."""

    def __init__(self, net: nn.Module, chunk_size: int | None, checkpointing: bool) -> None:
        self.net, self.chunk_size, self.checkpointing = net, chunk_size, checkpointing
        self.drops = drop_layers(net)
        self.has_batch_norm = bool(batch_norms(net))
        self.learns = any(p.requires_grad for p in net.parameters())

    def __call__(
        self,
        views: Sequence[Tensor],
        view_keys: Sequence[int],
        indexes: Tensor | None,
        masks: Sequence[Tensor] | None = None,
        tokens: bool = False,
    ) -> list[Tensor]:
        """Features for each view. Sample i of view v gets the key (view_keys[v], indexes[i])."""
        # Views of one size share a forward, unless BatchNorm would then mix their statistics.
        apart = (self.has_batch_norm and self.net.training) or masks is not None
        feats: list[Tensor] = []
        for _, group in groupby(range(len(views)), lambda v: v if apart else views[v].shape):
            members = list(group)
            images = torch.cat([views[v] for v in members]) if members[1:] else views[members[0]]
            keys = None
            if self.drops and indexes is not None and len(indexes) == len(views[members[0]]):
                keys = torch.cat([rng.split(view_keys[v], indexes) for v in members])
            keep = None if masks is None else masks[members[0]]
            feats += self._in_chunks(images, keys, keep, tokens).chunk(len(members))
        return feats

    def _in_chunks(
        self, images: Tensor, keys: Tensor | None, keep: Tensor | None, tokens: bool
    ) -> Tensor:
        size = self.chunk_size
        # Evaluation sizes its own batches. Chunks of its uneven ones would put FSDP out of step.
        if not size or size >= len(images) or not (self.net.training or torch.is_grad_enabled()):
            return self._forward(images, keys, keep, tokens)
        outputs = []
        for start in range(0, len(images), size):
            rows = slice(start, start + size)
            chunk_keys, chunk_keep = (None if t is None else t[rows] for t in (keys, keep))
            # A chunk keeps only its input and output, and runs again in the backward pass.
            run = partial(self._forward, keys=chunk_keys, keep=chunk_keep, tokens=tokens)
            outputs.append(self._recomputed(self.net, run, chunk_keys, images[rows]))
        return torch.cat(outputs)

    def _forward(
        self, images: Tensor, keys: Tensor | None, keep: Tensor | None, tokens: bool
    ) -> Tensor:
        run: Callable[[Tensor], Tensor] = self.net
        if tokens or keep is not None:
            run = partial(tokens_of if tokens else pooled_of, self.net, keep=keep)
        with keyed(self.drops, keys):
            if not self.checkpointing:
                return run(images)
            parts = blocks(self.net)
            if not parts:
                return self._recomputed(self.net, run, keys, images)
            with self._each_recomputed(parts, keys):
                return run(images)

    @contextlib.contextmanager
    def _each_recomputed(self, parts: list[nn.Module], keys: Tensor | None) -> Iterator[None]:
        for part in parts:
            vars(part)["forward"] = partial(self._recomputed, part, part.forward, keys)
        try:
            yield
        finally:
            for part in parts:
                del vars(part)["forward"]

    def _recomputed(
        self, module: nn.Module, run: Callable[..., Any], keys: Tensor | None, *args: Any, **kw: Any
    ) -> Any:
        if not (self.learns and torch.is_grad_enabled()):
            return run(*args, **kw)
        runs = 0

        def run_with_same_effects(*args: Any) -> Any:
            nonlocal runs
            runs += 1
            if runs == 1:
                return run(*args, **kw)
            with keyed(self.drops, keys), statistics_kept(module):
                return run(*args, **kw)

        # Only the non-reentrant kind works with DDP and several forwards.
        return checkpoint(run_with_same_effects, *args, use_reentrant=False)
