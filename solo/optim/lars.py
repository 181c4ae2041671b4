"""Layer-wise adaptive rate scaling (You et al., 2017)."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from solo import distributed


class LARS(torch.optim.Optimizer):
    """SGD in which each tensor's step is scaled by eta · ‖w‖ / (‖g‖ + weight_decay · ‖w‖).

    Args:
        clip_lr: never let that factor, divided by the rate, exceed 1 (LARC).
        exclude_bias_n_norm: tensors of one dimension get neither the factor nor weight decay.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        eta: float = 1e-3,
        eps: float = 1e-8,
        clip_lr: bool = False,
        exclude_bias_n_norm: bool = False,
    ) -> None:
        sgd = {"lr": lr, "momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        lars = {"eta": eta, "eps": eps, "clip_lr": clip_lr, "weight_decay": weight_decay}
        super().__init__(params, sgd | lars | {"exclude_bias_n_norm": exclude_bias_n_norm})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            params = [p for p in group["params"] if p.grad is not None]
            plain = [p for p in params if p.ndim <= 1 and group["exclude_bias_n_norm"]]
            adapted = [p for p in params if p.ndim > 1 or not group["exclude_bias_n_norm"]]
            if plain:
                self._descend(plain, [distributed.local(p.grad) for p in plain], group)
            if adapted:
                self._descend(adapted, _adapted_gradients(adapted, group), group)
        return loss

    def _descend(self, params: list[Tensor], updates: list[Tensor], group: dict[str, Any]) -> None:
        momentum = group["momentum"]
        if momentum:
            fresh = [p for p in params if "momentum_buffer" not in self.state[p]]
            for p in fresh:
                self.state[p]["momentum_buffer"] = torch.zeros_like(p)
            buffers = [distributed.local(self.state[p]["momentum_buffer"]) for p in params]
            torch._foreach_mul_(buffers, momentum)
            torch._foreach_add_(buffers, updates, alpha=1 - group["dampening"])
            for p, buffer, update in zip(params, buffers, updates, strict=True) if fresh else ():
                if any(p is other for other in fresh):  # the first step is not dampened
                    buffer.copy_(update)
            if group["nesterov"]:
                buffers = list(torch._foreach_add(updates, buffers, alpha=momentum))
            updates = buffers
        torch._foreach_add_([distributed.local(p) for p in params], updates, alpha=-group["lr"])


def _adapted_gradients(params: list[Any], group: dict[str, Any]) -> list[Tensor]:
    grads = [p.grad for p in params]
    weight_norms, grad_norms = distributed.norms(params + grads).chunk(2)
    decay = group["weight_decay"]
    trust = group["eta"] * weight_norms / (grad_norms + decay * weight_norms + group["eps"])
    if group["clip_lr"]:
        trust = (trust / max(group["lr"], 1e-30)).clamp(max=1)
    trust = torch.where((weight_norms > 0) & (grad_norms > 0), trust, 1)
    own_grads, own_params = ([distributed.local(t) for t in ts] for ts in (grads, params))
    updates = list(torch._foreach_add(own_grads, own_params, alpha=decay))
    torch._foreach_mul_(updates, trust.unbind())
    return updates
