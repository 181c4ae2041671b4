"""Parts for methods on vision transformers: fixed positions, and decoders of hidden patches."""

import math

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from solo.config.blocks.views import as_shape
from solo.nn.positions import resize_positions, sincos
from solo.nn.tokens import Grid, Tokens, padding_bias


@torch.no_grad()
def xavier_init(net: nn.Module, split_qkv: bool = False) -> None:
    """With `split_qkv`, an attention's queries, keys and values count as three layers."""
    for name, layer in net.named_modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            weight = layer.weight.view(len(layer.weight), -1)
            for part in weight.chunk(3 if split_qkv and name.endswith("qkv") else 1):
                nn.init.xavier_uniform_(part)
            if layer.bias is not None:
                layer.bias.zero_()


class _Completer(nn.Module):
    """A narrow transformer over the visible tokens, and a mask token for each hidden patch."""

    def __init__(
        self, inputs: int, outputs: int, width: int, depth: int, heads: int, norm_eps: float = 1e-5
    ) -> None:
        super().__init__()
        self.embed = nn.Linear(inputs, width)
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.blocks = nn.Sequential(*(Block(width, heads, qkv_bias=True) for _ in range(depth)))
        self.norm = nn.LayerNorm(width, norm_eps)
        self.predict = nn.Linear(width, outputs)
        xavier_init(self)

    def positions(self, side: int | Grid) -> Tensor:
        return sincos(side, self.mask_token.shape[2], self.mask_token)

    def complete(self, known: Tensor, asked: Tensor, bias: Tensor | None = None) -> Tensor:
        """The predictions for the tokens `asked`, which follow `known` in one sequence."""
        x = torch.cat([known, asked], dim=1)
        if bias is None:
            x = self.blocks(x)
        else:
            for block in self.blocks:
                x = block(x, attn_mask=bias)
        return self.predict(self.norm(x[:, known.shape[1] :]))


class PatchDecoder(_Completer):
    """Predicts every patch at once (He et al., 2022)."""

    learned_grid: Grid | None = None

    def learn_positions(self, grid: Grid, num_prefix: int) -> None:
        """Use learned position embeddings, for the prefix tokens too, in place of fixed ones."""
        width = self.mask_token.shape[2]
        self.learned_grid = grid
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, num_prefix + math.prod(grid), width))

    def positions(self, side: int | Grid) -> Tensor:
        if self.learned_grid is None:
            return super().positions(side)
        learned = self.pos_embed[0, -math.prod(self.learned_grid) :]
        if as_shape(side) == self.learned_grid:
            return learned
        return resize_positions(learned, self.learned_grid, as_shape(side), "antialiased")

    def forward(self, tokens: Tokens, keep: Tensor, side: int | Grid) -> Tensor:
        """The tokens of the (B, K) positions `keep` -> (B, L, outputs).

        `side` is the side of a square grid, or (height, width).
        """
        positions = self.positions(side)
        visible = self.embed(tokens.patches)
        blank = self.mask_token.expand(len(keep), len(positions), -1)
        patches = blank.scatter(1, keep[..., None].expand_as(visible), visible.to(blank.dtype))
        prefix = self.embed(tokens.prefix)
        if self.learned_grid is not None:
            prefix = prefix + self.pos_embed[:, : prefix.shape[1]]
        return self.complete(prefix, patches + positions)


class PatchPredictor(_Completer):
    """Predicts each of several blocks of patches by itself (Assran et al., 2023)."""

    def forward(
        self,
        tokens: Tokens,
        keep: Tensor,
        wanted: Tensor,
        side: int | Grid,
        keep_valid: Tensor | None = None,
        wanted_valid: Tensor | None = None,
    ) -> Tensor:
        """The tokens of the (B, K) positions `keep`, and (B, N, T) positions -> (B, N·T, outputs).

        `keep_valid` and `wanted_valid` have the shapes of `keep` and `wanted`, and are false for
        padding. Padding changes no other prediction, and its own means nothing.
        """
        positions = self.positions(side)
        num_blocks = wanted.shape[1]
        context = [self.embed(tokens.prefix), self.embed(tokens.patches) + positions[keep]]
        known = _for_each_block(torch.cat(context, dim=1), num_blocks)
        asked = self.mask_token + positions[wanted.flatten(0, 1)]
        bias = None
        if keep_valid is not None or wanted_valid is not None:
            valid = [
                _for_each_block(_or_all(keep_valid, keep), num_blocks),
                _or_all(wanted_valid, wanted).flatten(0, 1),
            ]
            bias = padding_bias(torch.cat(valid, dim=1), tokens.prefix.shape[1], asked.dtype)
        return self.complete(known, asked, bias).unflatten(0, (len(keep), -1)).flatten(1, 2)


def _for_each_block(x: Tensor, num_blocks: int) -> Tensor:
    """(B, ...) -> (B·N, ...), with each sample N times in a row."""
    return x[:, None].expand(-1, num_blocks, *x.shape[1:]).flatten(0, 1)


def _or_all(valid: Tensor | None, positions: Tensor) -> Tensor:
    return torch.ones_like(positions, dtype=torch.bool) if valid is None else valid
