"""Drop-path and dropout whose masks follow the sample, whatever its batch or rank."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from timm.layers import DropPath
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd
from torchvision.ops import StochasticDepth

from solo import rng
from solo.nn.precision import widened_dtype
from solo.nn.transfer import to_device


class KeyedDrop(nn.Module):
    """Drops whole samples (drop-path) or single values (dropout)."""

    def __init__(self, p: float, name: str, whole_samples: bool, rescale: bool = True) -> None:
        super().__init__()
        self.p = p
        self.whole_samples = whole_samples
        self.rescale = rescale
        self.key = rng.key("drop", name)
        # This layer's (B,) row of a DropTable, during a forward that has keys.
        self.row: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        # Given its row, drop-path reads neither `p` nor `key`. These differ from block to block,
        # and the blocks share one compiled graph.
        row = self.row
        if row is None:
            if not self.p:
                return x
            keys = torch.randint(2**62, (len(x),), device=x.device)
            [row] = DropTable([self]).draw(keys, x.dtype)
        if not self.whole_samples:
            return self._drop_values(x, row)
        if x.shape[0] == row.shape[0]:
            return x * row.to(x.dtype).view(-1, *[1] * (x.dim() - 1))
        # The first dimension may be samples × windows, as in Swin.
        return (x.reshape(row.shape[0], -1) * row.to(x.dtype)[:, None]).view(x.shape)

    def _drop_values(self, x: Tensor, keys: Tensor) -> Tensor:
        values = x.reshape(keys.shape[0], -1)
        keep = (rng.uniform(keys, values.shape[1]) >= self.p).to(x.dtype)
        return (values * (keep / self.divisor)).view(x.shape)

    @property
    def divisor(self) -> float:
        """What is kept is divided by this, so that the mean stays the same."""
        return 1 - self.p if self.rescale and self.p < 1 else 1.0

    def extra_repr(self) -> str:
        return f"p={self.p:.3g}, whole_samples={self.whole_samples}"


class _Columns(NamedTuple):
    """The layers' constants, each as an (L, 1) tensor."""

    keys: Tensor
    probabilities: Tensor
    scales: Tensor


class DropTable:
    """Draws for all of a network's layers at once, with a row for each layer."""

    def __init__(self, layers: Sequence[KeyedDrop]) -> None:
        self.layers = list(layers)
        self._columns: _Columns | None = None
        self._made_for: tuple[object, ...] = ()

    def draw(self, sample_keys: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """Each layer's (B,) row for (B,) keys, in a network whose input has that `dtype`.

        Drop-path's row holds the factor of each sample. Dropout's holds the key of each sample's
        mask, whose size only the layer knows.
        """
        columns = self._constants(sample_keys.device, widened_dtype(dtype))
        keys = rng.split(columns.keys, sample_keys)  # (L, B)
        numbers = rng.uniform(keys.flatten(), 1).view(keys.shape)
        factors = (numbers >= columns.probabilities) * columns.scales
        return [
            factors[number] if layer.whole_samples else keys[number]
            for number, layer in enumerate(self.layers)
        ]

    def _constants(self, device: torch.device, dtype: torch.dtype) -> _Columns:
        wanted = (device, dtype, [layer.p for layer in self.layers])
        if self._columns is None or self._made_for != wanted:
            self._columns = _Columns(
                keys=to_device([[layer.key] for layer in self.layers], device, torch.int64),
                probabilities=to_device(
                    [[layer.p] for layer in self.layers], device, torch.float32
                ),
                scales=to_device([[1 / layer.divisor] for layer in self.layers], device, dtype),
            )
            self._made_for = wanted
        return self._columns


@contextlib.contextmanager
def with_rows(layers: Sequence[KeyedDrop], rows: Sequence[Tensor | None]) -> Iterator[None]:
    """Give each layer its row of a DropTable, for the forwards in here."""
    before = [layer.row for layer in layers]
    for layer, row in zip(layers, rows, strict=True):
        layer.row = row
    try:
        yield
    finally:
        for layer, row in zip(layers, before, strict=True):
            layer.row = row


def keyed(
    layers: list[KeyedDrop], sample_keys: Tensor | None
) -> contextlib.AbstractContextManager[None]:
    """In here, the masks of `layers` follow from the samples' (B,) keys."""
    if sample_keys is None or not layers:
        return with_rows(layers, [None] * len(layers))
    return with_rows(layers, DropTable(layers).draw(sample_keys, torch.get_default_dtype()))


def _drop_path_rate(layer: nn.Module) -> float | None:
    """None unless `layer` is the drop-path layer of timm, torchvision or transformers."""
    if isinstance(layer, StochasticDepth):
        return layer.p if layer.mode == "row" else None
    kind = type(layer)
    in_transformers = kind.__module__.startswith("transformers.") and "DropPath" in kind.__name__
    return vars(layer).get("drop_prob") if isinstance(layer, DropPath) or in_transformers else None


def key_dropout(net: nn.Module) -> None:
    """Replace the active drop-path and dropout layers of `net`, in place."""
    modules = list(net.named_modules())
    drop_path_places = {
        (type(parent), name)
        for _, parent in modules
        for name, layer in parent.named_children()
        if _drop_path_rate(layer)
    }
    for path, parent in modules:
        for name, layer in list(parent.named_children()):
            place = f"{path}.{name}"
            rate = _drop_path_rate(layer)
            if rate:
                rescale = getattr(layer, "scale_by_keep", True)
                new = KeyedDrop(rate, place, whole_samples=True, rescale=rescale)
            elif (rate is not None or isinstance(layer, nn.Identity)) and (
                (type(parent), name) in drop_path_places
            ):
                # The first block drops nothing, but must look like the rest to share their graph.
                new = KeyedDrop(0.0, place, whole_samples=True)
            elif type(layer) is nn.Dropout and layer.p:
                new = KeyedDrop(layer.p, place, whole_samples=False)
                if name == "attn_drop" and hasattr(parent, "fused_attn"):
                    vars(parent)["fused_attn"] = False  # that kernel draws its own numbers
            else:
                continue
            setattr(parent, name, new)


def drop_layers(net: nn.Module) -> list[KeyedDrop]:
    """The keyed layers of `net`, or none if it never drops anything."""
    layers = [layer for layer in net.modules() if isinstance(layer, KeyedDrop)]
    return layers if any(layer.p for layer in layers) else []


def remove_dropout(net: nn.Module) -> None:
    for layer in net.modules():
        if isinstance(layer, KeyedDrop | _DropoutNd | StochasticDepth):
            layer.p = 0.0
        # As in timm's DropPath, DropBlock and ResNet, and in attention layers.
        for name in ("drop_prob", "drop_rate", "dropout", "attention_dropout", "dropout_prob"):
            if isinstance(vars(layer).get(name), float):
                setattr(layer, name, 0.0)
