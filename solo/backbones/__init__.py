"""Networks that map images (N, C, H, W) to features (N, D)."""

from solo.backbones.build import backbone_names, build_backbone
from solo.backbones.spec import BackboneSpec
from solo.backbones.store import load_backbone

__all__ = ["BackboneSpec", "backbone_names", "build_backbone", "load_backbone"]
