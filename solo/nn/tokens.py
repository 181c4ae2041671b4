"""A backbone's features patch by patch: a ViT's tokens, or another network's last feature map."""

from typing import Any, NamedTuple

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from solo.errors import ConfigError


class Tokens(NamedTuple):
    pooled: Tensor  # (B, D), as calling the network gives it
    prefix: Tensor  # (B, P, W): class and register tokens, of which a CNN has none
    patches: Tensor  # (B, L, W), row by row


def is_vit(net: nn.Module) -> bool:
    return isinstance(net, VisionTransformer) and not hasattr(net, "dist_token")


def grid_side(vit: Any, images: Tensor) -> int:
    """The number of patches along one side of `images`."""
    return images.shape[-1] // vit.patch_embed.patch_size[0]


def take(tokens: Tensor, positions: Tensor) -> Tensor:
    """(B, L, D) at (B, K) positions -> (B, K, D)."""
    return tokens.gather(1, positions[..., None].expand(-1, -1, tokens.shape[2]))


def tokens_of(
    net: Any, images: Tensor, mask: Tensor | None = None, mask_token: Tensor | None = None
) -> Tokens:
    """A ViT also takes a `mask`: the (B, K) positions of the only patches that it sees or, with a
    `mask_token`, (B, L) booleans for the patches that this token replaces."""
    body, head = _halves(net)
    x = body(images) if mask is None else _masked(net, images, mask, mask_token)
    pooled, prefix = head(x), getattr(net, "num_prefix_tokens", 0)
    if x.dim() == 4:
        channels_last = getattr(net, "output_fmt", "NCHW") == "NHWC"
        x, prefix = x.flatten(1, 2) if channels_last else x.flatten(2).mT, 0
    return Tokens(pooled, x[:, :prefix], x[:, prefix:])


def _masked(net: Any, images: Tensor, mask: Tensor, mask_token: Tensor | None) -> Tensor:
    x, prefix = net.patch_embed(images), net.num_prefix_tokens
    if mask_token is not None:
        x = torch.where(mask.view(*x.shape[:-1], 1), mask_token.to(x.dtype), x)
    x = net._pos_embed(x)
    if mask_token is None:
        x = torch.cat([x[:, :prefix], take(x[:, prefix:], mask)], dim=1)
    return net.norm(net.blocks(net.norm_pre(x)))


def _halves(net: Any) -> tuple[Any, Any]:
    if hasattr(net, "forward_features") and hasattr(net, "forward_head"):
        return net.forward_features, net.forward_head
    for place, layer in enumerate(net if isinstance(net, nn.Sequential) else ()):
        if isinstance(layer, nn.AdaptiveAvgPool2d):
            return net[:place], net[place:]
    raise ConfigError(
        "Patch features need a backbone with forward_features and forward_head, as timm's have. "
        f"{type(net).__name__} lacks them."
    )


@torch.no_grad()
def patch_width(net: nn.Module, channels: int, size: int) -> int:
    training = net.training
    width = tokens_of(net.eval(), torch.zeros(1, channels, size, size)).patches.shape[2]
    net.train(training)
    return width
