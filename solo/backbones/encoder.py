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
from solo.nn.tokens import Tokens, tokens_of

Net = Callable[[Tensor, Tensor | None], Sequence[Tensor]]  # of the images and their mask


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
        mask_token: Tensor | None = None,
    ) -> list[Any]:
        """Features or Tokens for each view. Sample i of view v has the key (view_keys[v],
        indexes[i])."""

        def net(images: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
            if not tokens and mask is None:
                return (self.net(images),)
            return tokens_of(self.net, images, mask, mask_token)[: None if tokens else 1]

        def kind(v: int) -> Any:
            """Views of one kind share a forward, unless BatchNorm would mix their statistics."""
            if self.has_batch_norm and self.net.training:
                return v
            return views[v].shape, masks and masks[v].shape

        found: list[Any] = []
        for _, group in groupby(range(len(views)), kind):
            members = list(group)
            images = torch.cat([views[v] for v in members]) if members[1:] else views[members[0]]
            keys = None
            if self.drops and indexes is not None and len(indexes) == len(views[members[0]]):
                keys = torch.cat([rng.split(view_keys[v], indexes) for v in members])
            mask = None if masks is None else torch.cat([masks[v] for v in members])
            parts = (part.chunk(len(members)) for part in self._in_chunks(net, images, keys, mask))
            found += [Tokens(*view) if tokens else view[0] for view in zip(*parts, strict=True)]
        return found

    def _in_chunks(
        self, net: Net, images: Tensor, keys: Tensor | None, mask: Tensor | None
    ) -> Sequence[Tensor]:
        size = self.chunk_size
        # Evaluation sizes its own batches. Chunks of its uneven ones would put FSDP out of step.
        if not size or size >= len(images) or not (self.net.training or torch.is_grad_enabled()):
            return self._forward(net, keys, mask, images)
        outputs = []
        for start in range(0, len(images), size):
            rows = slice(start, start + size)
            chunk_keys, chunk_mask = (None if t is None else t[rows] for t in (keys, mask))
            # A chunk keeps only its input and output, and runs again in the backward pass.
            run = partial(self._forward, net, chunk_keys, chunk_mask)
            outputs.append(self._recomputed(self.net, run, chunk_keys, images[rows]))
        return [torch.cat(parts) for parts in zip(*outputs, strict=True)]

    def _forward(
        self, net: Net, keys: Tensor | None, mask: Tensor | None, images: Tensor
    ) -> Sequence[Tensor]:
        with keyed(self.drops, keys):
            if not self.checkpointing:
                return net(images, mask)
            parts = blocks(self.net)
            if not parts:
                return self._recomputed(self.net, net, keys, images, mask)
            with self._each_recomputed(parts, keys):
                return net(images, mask)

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
