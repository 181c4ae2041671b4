"""From a spec to a network."""

from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
from timm.models import MetaFormer, ResNet, VisionTransformer, is_model_in_modules
from torch import nn

from solo.backbones.cnns import SmallCNN, WideResNet28
from solo.backbones.positions import RESIZINGS, AnySizeViT
from solo.backbones.spec import BackboneSpec
from solo.errors import ConfigError, nearest

OWN: dict[str, Callable[..., nn.Module]] = {
    "small_cnn": SmallCNN,
    "wide_resnet28w2": partial(WideResNet28, 2),
    "wide_resnet28w8": partial(WideResNet28, 8),
}
# solo-learn's names that are not timm's too.
ALIASES = {
    **{f"vit_{size}": f"vit_{size}_patch16_224" for size in ("tiny", "small", "base", "large")},
    **{f"swin_{s}": f"swin_{s}_patch4_window7_224" for s in ("tiny", "small", "base", "large")},
}


def backbone_names() -> list[str]:
    return [*OWN, *ALIASES, *timm.list_models()]


def check_name(name: str) -> None:
    if name not in OWN and name not in ALIASES and (":" in name or not timm.is_model(name)):
        raise ConfigError(
            f"backbone.name: there is no backbone {name!r}. Did you mean "
            f"{nearest(name, backbone_names())}? `solo list backbones` shows them all."
        )


def is_resnet(name: str) -> bool:
    return is_model_in_modules(name, ["resnet", "res2net", "resnest", "sknet"])


def timm_arguments(spec: BackboneSpec) -> tuple[str, dict[str, Any]]:
    """The name and the arguments with which timm builds `spec`, before any change of stem."""
    name, given = ALIASES.get(spec.architecture, spec.architecture), dict(spec.kwargs)
    given.pop("norm_before_pool", None)
    given.pop("position_resizing", None)
    if "norm_eps" in given and is_model_in_modules(name, ["vision_transformer"]):
        given["norm_layer"] = partial(nn.LayerNorm, eps=given.pop("norm_eps"))
    arguments: dict[str, Any] = {"num_classes": 0}
    if len(spec.mean) != 3:
        arguments["in_chans"] = len(spec.mean)
    if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        arguments["img_size"] = spec.input_size
    # Small crops come at another size than the large ones.
    if is_model_in_modules(name, ["vision_transformer", "deit", "eva"]):
        arguments["dynamic_img_size"] = True
    elif is_model_in_modules(name, ["swin_transformer"]):
        arguments["strict_img_size"] = False
    elif is_resnet(name):  # torchvision's name and default, as in solo-learn
        arguments["zero_init_last"] = given.pop("zero_init_residual", False)
    return name, arguments | given


def build_backbone(spec: BackboneSpec) -> nn.Module:
    """The network that `spec` describes, with fresh weights."""
    check_name(spec.architecture)
    for key in ("pretrained", "checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay"):
        if spec.kwargs.get(key):
            raise ConfigError(f"backbone.kwargs.{key} is not supported: use backbone.weights.")
    try:
        if spec.architecture in OWN:
            net = OWN[spec.architecture](in_chans=len(spec.mean), **spec.kwargs)
        else:
            name, arguments = timm_arguments(spec)
            net = timm.create_model(name, **arguments)
    except (TypeError, ValueError, AssertionError, RuntimeError, KeyError) as error:
        raise ConfigError(
            f"backbone.kwargs: cannot build {spec.architecture} for {spec.input_size} px images "
            f"with {dict(spec.kwargs)}: {error}"
        ) from error
    if type(net) is VisionTransformer:
        _let_positions_resize(net, spec.kwargs.get("position_resizing", RESIZINGS[0]))
    if spec.stem != "standard":
        _use_cifar_stem(net, spec.architecture, padding=1 if spec.stem == "cifar" else 2)
    if spec.kwargs.get("norm_before_pool"):
        _normalise_before_pooling(net)
    return net


def _let_positions_resize(net: Any, how: str) -> None:
    if how not in RESIZINGS:
        raise ConfigError(f"backbone.kwargs.position_resizing must be one of {RESIZINGS}.")
    net.__class__, net.position_resizing = AnySizeViT, how


def _use_cifar_stem(net: nn.Module, name: str, padding: int) -> None:
    """Keep small images at full resolution: a 3×3 convolution of stride 1, and no pooling.

    solo-learn pads by 2. Its weights need that, but every later map is larger for it.
    """
    if not isinstance(net, ResNet):
        raise ConfigError(f"backbone.stem: cifar is for ResNets, and {name} is not one.")
    if isinstance(net.conv1, nn.Sequential):  # a deep stem is made of 3×3 convolutions already
        vars(net.conv1[0])["stride"] = (1, 1)
    else:
        shape = net.conv1.in_channels, net.conv1.out_channels
        net.conv1 = nn.Conv2d(*shape, kernel_size=3, padding=padding, bias=False)
    net.add_module("maxpool", nn.Identity())


class _NormThenPool(nn.GroupNorm):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input).mean((2, 3), keepdim=True)


def _normalise_before_pooling(net: Any) -> None:
    """PoolFormer's head as its authors and solo-learn have it. timm's pools first."""
    if not isinstance(net, MetaFormer):
        raise ConfigError("backbone.kwargs.norm_before_pool is for PoolFormers.")
    net.head.add_module("global_pool", nn.Identity())
    net.head.add_module("norm", _NormThenPool(1, net.num_features))


@torch.no_grad()
def feature_width(
    net: nn.Module, spec: BackboneSpec, sizes: set[int], key: str = "augmentations"
) -> int:
    """Found by a forward at each of `sizes`, which also shows that the network accepts them."""
    training, widths = net.training, set()
    net.eval()
    for size in sizes:
        try:
            feats = net(torch.zeros(1, len(spec.mean), size, size))
        except (AssertionError, RuntimeError, ValueError) as error:
            raise ConfigError(
                f"{key}: {spec.architecture} cannot take a crop_size of {size}: {error}"
            ) from error
        widths.add(feats.shape[1:] if isinstance(feats, torch.Tensor) else ())
    net.train(training)
    shape = widths.pop()
    if widths or len(shape) != 1:
        raise ConfigError(
            f"backbone.kwargs: {spec.architecture} must give one vector for each image."
        )
    return shape[0]
