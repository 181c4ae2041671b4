"""All that it takes to rebuild a backbone and to feed it."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from solo.config.convert import plain

Weights = dict[str, Tensor]
Network = Literal["student", "teacher"]

MASK_TOKEN = "mask_token"  # its name in a checkpoint; it is no part of the backbone


@dataclass(frozen=True)
class BackboneSpec:
    architecture: str  # a name from timm, solo-learn or solo
    kwargs: dict[str, Any]
    stem: Literal["standard", "cifar", "cifar_padded"]
    input_size: int  # the side of a square input, or else its height
    crop_pct: float  # evaluation takes the central square with this share of the shorter side
    mean: list[float]  # of pixels from 0 to 1
    std: list[float]
    # These two came with version 2 of the stored formats.
    input_width: int | None = None  # None for a square input
    value_range: list[float] | None = None  # the stored values that become 0 and 1, if not usual

    @property
    def input_shape(self) -> tuple[int, int]:
        """(height, width)"""
        return self.input_size, self.input_width or self.input_size

    def to_dict(self) -> dict[str, Any]:
        """The plain values that checkpoints and exports store."""
        return plain({each.name: getattr(self, each.name) for each in fields(BackboneSpec)})


@dataclass(frozen=True)
class OwnSpec(BackboneSpec):
    """A spec with the user's own code for the network. No file can give one."""

    factory: Callable[..., nn.Module] = field(kw_only=True, compare=False, repr=False)


class Stored(NamedTuple):
    """A backbone as it was read."""

    spec: BackboneSpec
    weights: Weights
    method: str | None = None  # that trained it
    network: Network | None = None  # which one this is, if the method has two
    released: Network | None = None  # which one its paper hands on
    mask_token: Tensor | None = None  # what its training put in place of a hidden patch


@dataclass(frozen=True)
class Hints:
    """What the user says about weights that do not say it themselves."""

    method: str | None = None
    name: str | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    network: Network | None = None


def crop_share(input_size: int) -> float:
    """Photographs are evaluated on their central 87.5%, and small images whole."""
    return 1.0 if input_size <= 96 else 0.875
