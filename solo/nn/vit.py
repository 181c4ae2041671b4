"""timm's vision transformers, token by token."""

from typing import Any

import torch
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn


def is_vit(net: nn.Module) -> bool:
    return isinstance(net, VisionTransformer) and not hasattr(net, "dist_token")


def take(tokens: Tensor, positions: Tensor) -> Tensor:
    """(B, L, D) at (B, K) positions -> (B, K, D)."""
    return tokens.gather(1, positions[..., None].expand(-1, -1, tokens.shape[2]))


def tokens_of(net: Any, images: Tensor, keep: Tensor | None = None) -> Tensor:
    """The normalised tokens, class and register tokens first. With (B, K) positions in `keep`, the
    network sees only those patches."""
    tokens, prefix = net._pos_embed(net.patch_embed(images)), net.num_prefix_tokens
    if keep is not None:
        tokens = torch.cat([tokens[:, :prefix], take(tokens[:, prefix:], keep)], dim=1)
    return net.norm(net.blocks(net.norm_pre(tokens)))


def pooled_of(net: Any, images: Tensor, keep: Tensor | None = None) -> Tensor:
    return net.forward_head(tokens_of(net, images, keep))


def sincos(side: int, dim: int, like: Tensor) -> Tensor:
    """(side², dim) fixed position embeddings: sines and cosines of the column, then of the row."""
    steps = torch.arange(max(side, dim), device=like.device, dtype=torch.float64)
    quarter = -(-dim // 4)
    angles = steps[:side, None] * 10000 ** (-steps[:quarter] / quarter)
    waves = torch.cat([angles.sin(), angles.cos()], dim=1)
    grid = torch.cat([waves.repeat(side, 1), waves.repeat_interleave(side, dim=0)], dim=1)
    return grid[:, :dim].to(like.dtype)


@torch.no_grad()
def xavier_init(net: nn.Module) -> None:
    for layer in net.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.xavier_uniform_(layer.weight.view(len(layer.weight), -1))
            if layer.bias is not None:
                layer.bias.zero_()


@torch.no_grad()
def use_fixed_positions(net: Any) -> None:
    """MAE's and MoCo v3's start: Xavier's weights, and position embeddings that are not learned."""
    xavier_init(net)
    if net.pos_embed is not None:
        fixed = sincos(net.patch_embed.grid_size[0], net.embed_dim, net.pos_embed)
        net.pos_embed.requires_grad_(False).zero_()[0, -len(fixed) :] = fixed


class PatchDecoder(nn.Module):
    """From the tokens of some patches to a prediction for every patch (He et al., 2022)."""

    def __init__(self, inputs: int, outputs: int, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.embed = nn.Linear(inputs, width)
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.blocks = nn.Sequential(*(Block(width, heads, qkv_bias=True) for _ in range(depth)))
        self.norm, self.predict = nn.LayerNorm(width), nn.Linear(width, outputs)
        xavier_init(self)

    def forward(self, tokens: Tensor, keep: Tensor, side: int) -> Tensor:
        """(B, prefix + K, D) tokens of the (B, K) positions `keep` -> (B, side², outputs)."""
        prefix, seen = self.embed(tokens).tensor_split([tokens.shape[1] - keep.shape[1]], dim=1)
        blank = self.mask_token.expand(len(tokens), side**2, -1)
        patches = blank.scatter(1, keep[..., None].expand_as(seen), seen.to(blank.dtype))
        x = torch.cat([prefix, patches + sincos(side, patches.shape[2], patches)], dim=1)
        return self.predict(self.norm(self.blocks(x))[:, -(side**2) :])
