"""Drop-path and dropout whose masks follow the sample, whatever its batch or rank."""

import contextlib
from collections.abc import Iterator

import torch
from timm.layers import DropPath
from torch import Tensor, nn

from solo import rng


class KeyedDrop(nn.Module):
    """Drops whole samples (drop-path) or single values (dropout)."""

    def __init__(self, p: float, name: str, whole_samples: bool, rescale: bool = True) -> None:
        super().__init__()
        self.p, self.whole_samples, self.rescale = p, whole_samples, rescale
        self.key = rng.key("drop", name)
        self.sample_keys: Tensor | None = None  # (B,), while `keyed` lasts

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.p:
            return x
        keys = self.sample_keys
        if keys is None:
            keys = torch.randint(2**62, (len(x),), device=x.device)
        # The first dimension may be samples × windows, as in Swin.
        rows = x.reshape(len(keys), -1)
        count = 1 if self.whole_samples else rows.shape[1]
        keep = (rng.uniform(rng.split(self.key, keys), count) >= self.p).to(x.dtype)
        if self.rescale and self.p < 1:
            keep = keep / (1 - self.p)
        if self.whole_samples and len(x) == len(keys):
            return x * keep.view(-1, *[1] * (x.dim() - 1))
        return (rows * keep).view(x.shape)

    def extra_repr(self) -> str:
        return f"p={self.p:.3g}, whole_samples={self.whole_samples}"


def key_dropout(net: nn.Module) -> None:
    """Replace the active drop-path and dropout layers of `net`, in place."""
    for path, parent in list(net.named_modules()):
        for name, layer in list(parent.named_children()):
            if isinstance(layer, DropPath) and layer.drop_prob:
                keyed = KeyedDrop(layer.drop_prob, f"{path}.{name}", True, layer.scale_by_keep)
            elif type(layer) is nn.Dropout and layer.p:
                keyed = KeyedDrop(layer.p, f"{path}.{name}", False)
                if name == "attn_drop" and hasattr(parent, "fused_attn"):
                    vars(parent)["fused_attn"] = False  # that kernel draws its own numbers
            else:
                continue
            setattr(parent, name, keyed)


def drop_layers(net: nn.Module) -> list[KeyedDrop]:
    return [layer for layer in net.modules() if isinstance(layer, KeyedDrop) and layer.p]


@contextlib.contextmanager
def keyed(layers: list[KeyedDrop], sample_keys: Tensor | None) -> Iterator[None]:
    before = [layer.sample_keys for layer in layers]
    for layer in layers:
        layer.sample_keys = sample_keys
    try:
        yield
    finally:
        for layer, keys in zip(layers, before, strict=True):
            layer.sample_keys = keys


def remove_dropout(net: nn.Module) -> None:
    for layer in net.modules():
        if isinstance(layer, KeyedDrop | nn.Dropout):
            layer.p = 0.0
        for rate in ("drop_prob", "drop_rate"):  # timm's DropPath, DropBlock and ResNet
            if isinstance(vars(layer).get(rate), float):
                setattr(layer, rate, 0.0)
