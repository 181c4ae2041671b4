"""All that it takes to rebuild a backbone and to feed it."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class BackboneSpec:
    architecture: str  # a name from timm, solo-learn or solo
    kwargs: dict[str, Any]
    stem: Literal["standard", "cifar", "cifar_padded"]
    input_size: int
    crop_pct: float  # evaluation takes the central square with this share of the shorter side
    mean: list[float]  # of pixels from 0 to 1
    std: list[float]


def crop_share(input_size: int) -> float:
    """Photographs are evaluated on their central 87.5%, and small images whole."""
    return 1.0 if input_size <= 96 else 0.875
