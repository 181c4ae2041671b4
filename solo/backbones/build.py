"""From a spec to a network, whatever its family."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from solo.backbones.families import FAMILIES, Adapter, adapter_for
from solo.backbones.families.base import probing
from solo.backbones.families.timm_network import TimmNetwork, timm_name
from solo.backbones.spec import BackboneSpec, crop_share
from solo.errors import ConfigError, did_you_mean

# These would load weights or settings that the spec does not record.
_REFUSED_KWARGS = ("pretrained", "checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay")


def backbone_names() -> list[str]:
    """Every value of `backbone.name`."""
    return list(dict.fromkeys(name for family in FAMILIES for name in family.names()))


def family_of(name: str) -> type[Adapter]:
    """The family that builds `backbone.name: NAME`."""
    for family in FAMILIES:
        if family.builds(name):
            return family
    raise ConfigError(
        f"backbone.name: there is no backbone {name!r}.{did_you_mean(name, backbone_names())} "
        "`solo list backbones` shows them all."
    )


def check_name(name: str) -> None:
    family_of(name)


def timm_arguments(spec: BackboneSpec) -> tuple[str, dict[str, Any]]:
    """The name and the arguments with which timm builds `spec`, before any change of stem."""
    family = family_of(spec.architecture)
    if not issubclass(family, TimmNetwork):
        family = TimmNetwork
    return timm_name(spec.architecture), family.arguments(spec)


def build_backbone(spec: BackboneSpec) -> nn.Module:
    """The network that `spec` describes, with fresh weights."""
    family = family_of(spec.architecture)
    for key in _REFUSED_KWARGS:
        if spec.kwargs.get(key):
            raise ConfigError(f"backbone.kwargs.{key} is not supported: use backbone.weights.")
    try:
        net = family.build(spec)
    except (TypeError, ValueError, AssertionError, RuntimeError, KeyError) as error:
        raise ConfigError(
            f"backbone.kwargs: cannot build {spec.architecture} for {spec.input_size} px images "
            f"with {dict(spec.kwargs)}: {error}"
        ) from error
    adapter_for(net).prepare(spec)
    return net


def at_size(spec: BackboneSpec, size: int) -> BackboneSpec:
    """The same network, with weights of the same shapes, fed with images of another size."""
    if size == spec.input_size:
        return spec
    kwargs = family_of(spec.architecture).size_arguments(spec) | spec.kwargs
    return replace(spec, kwargs=kwargs, input_size=size, crop_pct=crop_share(size))


def feature_width(
    net: nn.Module, spec: BackboneSpec, sizes: set[int], key: str = "augmentations"
) -> int:
    """Found by a forward at each of `sizes`, which also shows that the network accepts them."""
    shapes = set()
    for size in sizes:
        try:
            with probing(net):
                feats = adapter_for(net).features(torch.zeros(1, len(spec.mean), size, size))
        except (AssertionError, RuntimeError, ValueError) as error:
            raise ConfigError(
                f"{key}: {spec.architecture} cannot take a crop_size of {size}: {error}"
            ) from error
        shapes.add(feats.shape[1:] if isinstance(feats, torch.Tensor) else ())
    shape = shapes.pop()
    if shapes or len(shape) != 1:
        raise ConfigError(
            f"backbone.kwargs: {spec.architecture} must give one vector for each image."
        )
    return shape[0]


def patch_width(net: nn.Module, channels: int, size: int) -> int:
    """The width of a patch's features, found by a forward. It can differ from `feature_width`."""
    with probing(net):
        return adapter_for(net).tokens(torch.zeros(1, channels, size, size)).patches.shape[2]
