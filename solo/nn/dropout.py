"""Drop-path and dropout whose masks follow the sample, whatever its batch or rank."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from timm.layers import DropPath
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd
from torchvision.ops import StochasticDepth

from solo import rng
from solo.nn.attention import AttentionWithDropLayer
from solo.nn.precision import widened_dtype
from solo.nn.transfer import to_device

_CHANNEL_AXES: dict[type, int] = {nn.Dropout: 0, nn.Dropout1d: 1, nn.Dropout2d: 2, nn.Dropout3d: 3}


class KeyedDrop(nn.Module):
    """Drops whole samples (drop-path) or single values (dropout)."""

    def __init__(self, p: float, name: str, whole_samples: bool, rescale: bool = True) -> None:
        super().__init__()
        self.p = p
        self.whole_samples = whole_samples
        self.rescale = rescale
        self.key = rng.key("drop", name)
        self.sample_axis = 0  # of dropout's input; see `find_sample_axes`
        self.channel_axes = 0  # if above 0, this many last axes share one draw, as in Dropout2d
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
            keys = torch.randint(2**62, (x.shape[self.sample_axis],), device=x.device)
            [row] = DropTable([self]).draw(keys, x.dtype)
        if not self.whole_samples:
            return self._drop_values(x, row)
        if x.shape[0] == row.shape[0]:
            return x * row.to(x.dtype).view(-1, *[1] * (x.dim() - 1))
        # The first dimension may be samples × windows, as in Swin.
        return (x.reshape(row.shape[0], -1) * row.to(x.dtype)[:, None]).view(x.shape)

    def _drop_values(self, x: Tensor, keys: Tensor) -> Tensor:
        moved = x.transpose(0, self.sample_axis) if self.sample_axis else x
        shape = moved.shape[: max(moved.dim() - self.channel_axes, 2)]
        keep = (rng.uniform(keys, math.prod(shape) // keys.shape[0]) >= self.p).to(x.dtype)
        factors = (keep / self.divisor).view(*shape, *[1] * (moved.dim() - len(shape)))
        return x * (factors.transpose(0, self.sample_axis) if self.sample_axis else factors)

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
        if type(parent) is nn.MultiheadAttention and parent.dropout:
            drop = KeyedDrop(parent.dropout, f"{path}.attn_drop", whole_samples=False)
            AttentionWithDropLayer.convert(parent, drop.train(parent.training))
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
            elif isinstance(layer, _DropoutNd) and type(layer) in _CHANNEL_AXES and layer.p:
                new = KeyedDrop(layer.p, place, whole_samples=False)
                new.channel_axes = _CHANNEL_AXES[type(layer)]
                if name == "attn_drop" and hasattr(parent, "fused_attn"):
                    vars(parent)["fused_attn"] = False  # that kernel draws its own numbers
            else:
                continue
            setattr(parent, name, new)


def find_sample_axes(net: nn.Module, forward: Callable[[int], object]) -> None:
    """Tell each keyed dropout of `net` which axis of its input counts the samples.

    It is not always the first: torch's transformer layers take (tokens, samples, features) by
    default. `forward(count)` must run `net` on that many samples.
    """
    layers = [layer for layer in drop_layers(net) if not layer.whole_samples]
    if not layers:
        return
    shapes: dict[tuple[nn.Module, int], torch.Size] = {}
    for count in (2, 3):

        def note(layer: nn.Module, inputs: tuple[Tensor, ...], count: int = count) -> None:
            if inputs:
                shapes[layer, count] = inputs[0].shape

        with contextlib.ExitStack() as stack:
            for layer in layers:
                stack.enter_context(layer.register_forward_pre_hook(note))
            forward(count)
    for layer in layers:
        sizes = zip(shapes.get((layer, 2), ()), shapes.get((layer, 3), ()), strict=False)
        layer.sample_axis = next((axis for axis, (a, b) in enumerate(sizes) if a != b), 0)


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
