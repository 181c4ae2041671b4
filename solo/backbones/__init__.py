"""Networks that map images (N, C, H, W) to features (N, D)."""

from typing import Any

from solo.backbones import constructors
from solo.backbones.build import backbone_names, build_backbone
from solo.backbones.spec import BackboneSpec
from solo.backbones.store import load_backbone
from solo.lazy import submodule

__all__ = ["BackboneSpec", "backbone_names", "build_backbone", "load_backbone"]


def __getattr__(name: str) -> Any:
    if name in constructors.NAMES:
        return constructors.constructor(name)
    return submodule(__name__, name)
