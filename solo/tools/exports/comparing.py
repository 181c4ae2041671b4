"""What all writers share: comparing an export with its source, and refusing a backbone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from solo import rng
from solo.backbones.spec import BackboneSpec
from solo.errors import ConfigError

Written = tuple[float, str]  # how far the export differs once read back, and how to use it


def random_images(spec: BackboneSpec, count: int) -> Tensor:
    with rng.seeded("export", count):
        return torch.randn(count, len(spec.mean), *spec.input_shape)


@torch.no_grad()
def gap(
    source: Callable[[Tensor], Tensor],
    export: Callable[[Tensor], Any],
    spec: BackboneSpec,
    counts: tuple[int, ...] = (1, 3),
) -> float:
    """The largest difference of their outputs, as a share of the source's largest value."""
    batches = (random_images(spec, count) for count in counts)
    gaps = [difference(source(images), torch.as_tensor(export(images))) for images in batches]
    return float(torch.tensor(gaps).max())


def difference(ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape:
        return torch.inf
    return float((ours - theirs).abs().max() / ours.abs().max().clamp(min=1e-12))


def refusal(format: str, spec: BackboneSpec, why: str = "") -> ConfigError:
    if spec.stem != "standard" and not why:
        why = "with the CIFAR stem (backbone.stem=standard trains one without)"
    what = f"{spec.architecture} {why}".strip()
    return ConfigError(
        f"--format {format} cannot express {what}. --format onnx and --format state_dict take any "
        "backbone."
    )


def values_in_words(spec: BackboneSpec) -> str:
    if spec.value_range:
        return "with {:g} as 0 and {:g} as 1, and clipped to that".format(*spec.value_range)
    return "from 0 to 1"
