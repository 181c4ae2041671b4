"""Model families: how a kind of network is built, and how solo looks inside it.

A family is one file with one subclass of `Adapter`, and one line in `FAMILIES`.
"""

from torch import nn

from solo.backbones.families.any_module import AnyModule
from solo.backbones.families.base import Adapter, ViTAdapter
from solo.backbones.families.small_cnns import SmallCNNs
from solo.backbones.families.timm_distilled import TimmDistilled
from solo.backbones.families.timm_eva import TimmEva
from solo.backbones.families.timm_network import TimmNetwork
from solo.backbones.families.timm_vit import TimmViT
from solo.backbones.families.torchvision_cnn import TorchvisionCNN
from solo.backbones.families.torchvision_vit import TorchvisionViT
from solo.backbones.families.transformers_models import TransformersResNet, TransformersViT
from solo.errors import ConfigError

__all__ = ["FAMILIES", "Adapter", "ViTAdapter", "adapter_for", "is_vit", "vit_adapter_for"]

# The first family that claims a name or a network gets it, so the general ones come last.
FAMILIES: tuple[type[Adapter], ...] = (
    SmallCNNs,
    TimmDistilled,
    TimmViT,
    TimmEva,
    TimmNetwork,
    TorchvisionViT,
    TorchvisionCNN,
    TransformersResNet,
    TransformersViT,
    AnyModule,
)


def adapter_for(net: nn.Module) -> Adapter:
    """The adapter of the first family that accepts `net`. It is cheap to make."""
    for family in FAMILIES:
        if family.accepts(net):
            return family(net)
    raise TypeError(f"A backbone must be a torch.nn.Module, not {type(net).__name__}.")


def is_vit(net: nn.Module) -> bool:
    """Whether `net` can run with some of its patches hidden."""
    return isinstance(adapter_for(net), ViTAdapter)


def vit_adapter_for(net: nn.Module) -> ViTAdapter:
    """`adapter_for`, where only a vision transformer will do."""
    adapter = adapter_for(net)
    if not isinstance(adapter, ViTAdapter):
        raise ConfigError(
            "backbone.name: masking patches needs a vision transformer such as vit_small, "
            f"not a {type(net).__name__}."
        )
    return adapter
