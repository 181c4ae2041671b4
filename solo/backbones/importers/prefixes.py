"""Finding where in a state dict its backbones lie."""

import contextlib
import re

import torch

from solo.backbones.build import build_backbone
from solo.backbones.families.timm_vit import TimmViT
from solo.backbones.importers.architectures import RESNETS
from solo.backbones.spec import BackboneSpec, Hints, Weights
from solo.config.auto import IMAGENET_MEAN, IMAGENET_STD, LARGE_SIDE
from solo.errors import ConfigError

# A tensor that each backbone of a kind has exactly once, and a second one that confirms the kind.
_LANDMARKS = {
    "patch_embed.proj.weight": r"blocks\.0\.(0\.)?attn\.",  # a ViT
    "layer1.0.conv1.weight": r"conv1\.",  # a ResNet
    "4.0.conv1.weight": r"1\.running_mean",  # an nn.Sequential of a ResNet's children
}


def backbone_prefixes(state: Weights, hints: Hints) -> list[str]:
    """The prefix of each copy of the named architecture, or else of each ViT and ResNet."""
    names = tensor_names(hints)
    if names:
        found = [p for p in _prefixes_of(names[0], state) if all(p + n in state for n in names)]
        if found:
            return found
    found = []
    for landmark, second in _LANDMARKS.items():
        for prefix in _prefixes_of(landmark, state):
            if any(re.match(re.escape(prefix) + second, name) for name in state):
                found.append(prefix)
    return found


def tensor_names(hints: Hints) -> list[str]:
    """The parameters of the architecture that the user named, unless tensors show it anyway."""
    if not hints.name or hints.name in RESNETS.values() or TimmViT.builds(hints.name):
        return []
    spec = BackboneSpec(
        hints.name, hints.kwargs, "standard", LARGE_SIDE, 1.0, IMAGENET_MEAN, IMAGENET_STD
    )
    # A name or an argument that is wrong is reported when the network is built in earnest.
    with contextlib.suppress(ConfigError), torch.device("meta"):
        return [name for name, _ in build_backbone(spec).named_parameters()]
    return []


def _prefixes_of(ending: str, state: Weights) -> list[str]:
    return [name.removesuffix(ending) for name in state if f".{name}".endswith(f".{ending}")]
