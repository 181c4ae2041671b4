"""Predictors that treat each patch by itself: AIM's and CAPI's."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from solo.nn.positions import sincos
from solo.nn.precision import widened_dtype
from solo.nn.tokens import Grid
from solo.nn.vit import xavier_init

_FREQUENCIES = (7, 7e-4)  # the fastest and the slowest rotation, in turns across the image


def _feed_forward(width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(width, 4 * width, bias=False), nn.GELU(), nn.Linear(4 * width, width, bias=False)
    )


class NextPatchHead(nn.Module):
    """Residual MLP blocks on each token and its position (El-Nouby et al., 2024)."""

    def __init__(self, inputs: int, outputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.embed = nn.Linear(inputs, width, bias=False)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), _feed_forward(width)) for _ in range(depth)
        )
        self.predict = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, outputs))

    def forward(self, patches: Tensor, grid: Grid) -> Tensor:
        """(B, L, inputs) -> (B, L, outputs)."""
        x = self.embed(patches + sincos(grid, patches.shape[2], patches))
        for block in self.blocks:
            x = x + block(x)
        return self.predict(x)


class _CrossBlock(nn.Module):
    def __init__(self, inputs: int, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.RMSNorm(width, 1e-5)
        self.q = nn.Linear(width, width, bias=False)
        self.kv = nn.Linear(inputs, 2 * width, bias=False)
        self.proj = nn.Linear(width, width, bias=False)
        self.norm2 = nn.RMSNorm(width, 1e-5)
        self.mlp = _feed_forward(width)

    def forward(self, x: Tensor, context: Tensor, angles: Tensor, context_angles: Tensor) -> Tensor:
        projections = (self.q(self.norm1(x)), *self.kv(context).chunk(2, dim=2))
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in projections)
        seen = F.scaled_dot_product_attention(_rotated(q, angles), _rotated(k, context_angles), v)
        x = x + self.proj(seen.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    """As the authors do it: a channel that turns with the row is paired with one of the column."""
    first, second = x.chunk(2, dim=3)
    return (x * angles.cos() + torch.cat([-second, first], dim=3) * angles.sin()).to(x.dtype)


class CrossPredictor(nn.Module):
    """Mask tokens attend to the visible patches and not to each other, and know their places by
    rotary position embeddings (Darcet et al., 2025)."""

    def __init__(self, inputs: int, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.head_width = width // heads
        self.query_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.blocks = nn.ModuleList(_CrossBlock(inputs, width, heads) for _ in range(depth))
        xavier_init(self)

    def forward(self, context: Tensor, keep: Tensor, wanted: Tensor, grid: Grid) -> Tensor:
        """(B, K, inputs) patches at the positions `keep`, and (B, P) others -> (B, P, width)."""
        angles = self._angles(grid, context)
        x = self.query_token.expand(*wanted.shape, -1)
        for block in self.blocks:
            x = block(x, context, angles[wanted][:, None], angles[keep][:, None])
        return x

    def _angles(self, grid: Grid, like: Tensor) -> Tensor:
        """(L, a head's width): half of them follow the row, and half the column."""

        def steps(count: int) -> Tensor:
            return torch.linspace(0, 1, count, device=like.device, dtype=widened_dtype(like.dtype))

        fastest, slowest = _FREQUENCIES
        speeds = 2 * torch.pi * fastest * (slowest / fastest) ** steps(self.head_width // 4)
        places = torch.stack(torch.meshgrid(steps(grid[0]), steps(grid[1]), indexing="ij"), dim=2)
        return (places[..., None] * speeds.repeat(2)).flatten(2).flatten(0, 1)
