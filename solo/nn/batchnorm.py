"""BatchNorm over the global batch, on a CPU as well as on GPUs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from solo import distributed
from solo.errors import ConfigError
from solo.nn.precision import widened


class SyncBatchNorm(_BatchNorm):
    """Plain BatchNorm in one process or in eval mode; otherwise over all ranks."""

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"BatchNorm needs (N, C, ...), not {tuple(input.shape)}")

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or distributed.world_size() == 1:
            return super().forward(input)
        return self._across_ranks(input)

    @torch.compiler.disable
    def _across_ranks(self, input: Tensor) -> Tensor:
        momentum = self.momentum or 0.0
        if self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                momentum = 1 / float(self.num_batches_tracked)
        if input.is_cuda:
            return distributed.fused_batch_norm(input, self, momentum)
        mean, variance, count = _statistics(input)
        if self.running_mean is not None and self.running_var is not None:
            self.running_mean.lerp_(mean, momentum)
            self.running_var.lerp_(variance * count / (count - 1), momentum)
        return _Normalise.apply(input, self.weight, self.bias, mean, variance, count, self.eps)


class SyncBatchNormAct(SyncBatchNorm):
    """For timm's layers that hold their activation."""

    drop: nn.Module
    act: nn.Module

    def forward(self, input: Tensor) -> Tensor:
        return self.act(self.drop(super().forward(input)))


@torch.no_grad()
def _statistics(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Merges means and variances, as sums of squares would cancel badly in float32."""
    mean, variance = torch.batch_norm_update_stats(widened(x), None, None, 0.0)
    own = torch.stack([mean, variance, torch.full_like(mean, x.numel() // x.shape[1])])
    means, variances, counts = distributed.gather(own[None]).unbind(1)
    count = counts.sum(0)
    mean = (means * counts).sum(0) / count
    return mean, ((variances + (means - mean) ** 2) * counts).sum(0) / count, count


class _Normalise(torch.autograd.Function):
    """BatchNorm's gradient, given global statistics, with one collective."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        variance: Tensor,
        count: Tensor,
        eps: float,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, variance, count)
        ctx.eps = eps
        return F.batch_norm(x, mean, variance, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, variance, count = ctx.saved_tensors
        weight = torch.ones_like(mean) if weight is None else weight
        # As if the statistics were constants; the two terms below are what flows through them.
        grad_x, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
            grad, x, weight, mean, variance, None, None, False, ctx.eps, [True] * 3
        )
        by_weight, by_bias = distributed.all_sum(torch.stack([grad_weight, grad_bias])) / count
        inverse_std = (variance + ctx.eps).rsqrt()
        slope = weight * inverse_std**2 * by_weight
        offset = weight * inverse_std * by_bias - slope * mean
        shape = (-1, *[1] * (x.dim() - 2))
        grad_x -= torch.addcmul(offset.view(shape), x, slope.view(shape))
        _, wants_weight, wants_bias, *_ = ctx.needs_input_grad
        grads = grad_x, grad_weight if wants_weight else None, grad_bias if wants_bias else None
        return *grads, None, None, None, None


def batch_norms(module: nn.Module) -> list[_BatchNorm]:
    return [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]


def sync_batchnorm(module: nn.Module) -> None:
    """Make every BatchNorm in `module` synchronised, in place. Its tensors keep their names."""
    for layer in batch_norms(module):
        if isinstance(layer, SyncBatchNorm):
            continue
        if type(layer).forward in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
            layer.__class__ = SyncBatchNorm
        elif hasattr(layer, "act") and hasattr(layer, "drop"):
            layer.__class__ = SyncBatchNormAct
        else:
            raise ConfigError(
                f"sync_batchnorm cannot convert {type(layer).__name__}, which has a forward of its "
                "own. Derive it from solo.nn.SyncBatchNorm, or set sync_batchnorm=false."
            )


@contextlib.contextmanager
def statistics_kept(module: nn.Module) -> Iterator[None]:
    """Forwards in here leave the running statistics of `module` as they were."""
    # They get copies. Writing the old values back would be an in-place change to tensors that
    # autograd may have saved.
    kept = [(layer, dict(layer.named_buffers(recurse=False))) for layer in batch_norms(module)]
    for layer, buffers in kept:
        for name, buffer in buffers.items():
            setattr(layer, name, buffer.clone())
    try:
        yield
    finally:
        for layer, buffers in kept:
            for name, buffer in buffers.items():
                setattr(layer, name, buffer)
