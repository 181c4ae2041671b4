"""Parts for methods on vision transformers: fixed positions, and decoders of hidden patches."""

from typing import Any

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from solo.nn.tokens import Tokens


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
    """Position embeddings that are not learned, as in MAE, MoCo v3 and I-JEPA."""
    if net.pos_embed is not None:
        fixed = sincos(net.patch_embed.grid_size[0], net.embed_dim, net.pos_embed)
        net.pos_embed.requires_grad_(False).zero_()[0, -len(fixed) :] = fixed


class _Completer(nn.Module):
    """A narrow transformer over the tokens that were seen, and a blank one for each that is not."""

    def __init__(self, inputs: int, outputs: int, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.embed = nn.Linear(inputs, width)
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.blocks = nn.Sequential(*(Block(width, heads, qkv_bias=True) for _ in range(depth)))
        self.norm, self.predict = nn.LayerNorm(width), nn.Linear(width, outputs)
        xavier_init(self)

    def last(self, count: int, *parts: Tensor) -> Tensor:
        """The predictions at the last `count` places of the joined sequence."""
        return self.predict(self.norm(self.blocks(torch.cat(parts, dim=1))[:, -count:]))


class PatchDecoder(_Completer):
    """Predicts every patch at once (He et al., 2022)."""

    def forward(self, tokens: Tokens, keep: Tensor, side: int) -> Tensor:
        """The tokens of the (B, K) positions `keep` -> (B, side², outputs)."""
        seen, blank = self.embed(tokens.patches), self.mask_token.expand(len(keep), side**2, -1)
        patches = blank.scatter(1, keep[..., None].expand_as(seen), seen.to(blank.dtype))
        patches = patches + sincos(side, patches.shape[2], patches)
        return self.last(side**2, self.embed(tokens.prefix), patches)


class PatchPredictor(_Completer):
    """Predicts each of several blocks of patches by itself (Assran et al., 2023)."""

    def forward(self, tokens: Tokens, keep: Tensor, wanted: Tensor, side: int) -> Tensor:
        """The tokens of the (B, K) positions `keep`, and (B, N, T) positions -> (B, N·T, D)."""
        positions = sincos(side, self.mask_token.shape[2], self.mask_token)
        seen = torch.cat(
            [self.embed(tokens.prefix), self.embed(tokens.patches) + positions[keep]], 1
        )
        seen = seen[:, None].expand(-1, wanted.shape[1], -1, -1).flatten(0, 1)
        blank = self.mask_token + positions[wanted.flatten(0, 1)]
        return self.last(wanted.shape[2], seen, blank).unflatten(0, (len(keep), -1)).flatten(1, 2)
