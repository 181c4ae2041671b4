"""Changes to timm's layers that make a run repeat."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import AttentionPool2d
from timm.models import Hiera, VisionTransformerSAM
from timm.models.hieradet_sam2 import HieraDet
from timm.models.naflexvit import NaFlexEmbeds
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from solo.errors import log

# The methods that resize learned position embeddings in each forward.
_RESIZING_METHODS = {
    AttentionPool2d: "forward",
    Hiera: "_pos_embed",
    HieraDet: "_pos_embed",
    NaFlexEmbeds: "forward",
    VisionTransformerSAM: "forward_features",
}


def make_repeatable(net: nn.Module) -> None:
    for layer in net.modules():
        if getattr(layer, "aug_active", False):
            log.warning(
                "The random shift, jitter and rescaling of rotary positions is turned off, since "
                "the result would depend on the number of GPUs."
            )
            vars(layer)["aug_active"] = False
        for kind, method in _RESIZING_METHODS.items():
            if isinstance(layer, kind):
                vars(layer)[method] = partial(_with_repeatable_resizing, getattr(layer, method))


def _with_repeatable_resizing(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.are_deterministic_algorithms_enabled():
        return method(*args, **kwargs)
    with _ResizingByMatrices():
        return method(*args, **kwargs)


class _ResizingByMatrices(TorchFunctionMode):
    """Antialiased and bicubic resizing have no deterministic backward on CUDA."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_smooth = kwargs.get("mode") == "bicubic" or kwargs.get("antialias")
        if func is F.interpolate and is_smooth and kwargs.get("size") and args[0].requires_grad:
            return _resized(*args, **kwargs)
        return func(*args, **kwargs)


def _resized(planes: Tensor, size: tuple[int, int], **options: Any) -> Tensor:
    """Resizing is linear along each axis, so an identity matrix that is resized does the same."""
    matrices = []
    for old, new in zip(planes.shape[-2:], size, strict=True):
        identity = torch.eye(old, dtype=planes.dtype, device=planes.device)
        matrices.append(F.interpolate(identity[None, None], (new, old), **options)[0, 0])
    vertical, horizontal = matrices
    with torch.autocast(planes.device.type, enabled=False):
        return vertical @ planes @ horizontal.T
