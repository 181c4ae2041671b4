"""A backbone's features patch by patch: a ViT's tokens, or another network's last feature map."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

Grid = tuple[int, int]  # the (height, width) of a grid of patches


class Tokens(NamedTuple):
    pooled: Tensor  # (B, D), as calling the network gives it
    prefix: Tensor  # (B, P, W): class and register tokens, of which a CNN has none
    patches: Tensor  # (B, L, W), row by row


def take(tokens: Tensor, positions: Tensor) -> Tensor:
    """(B, L, D) at (B, K) positions -> (B, K, D)."""
    return tokens.gather(1, positions[..., None].expand(-1, -1, tokens.shape[2]))


def padding_bias(valid: Tensor, num_prefix: int, dtype: torch.dtype) -> Tensor:
    """What to add to attention scores so that no token attends to padding.

    (B, K) booleans for the tokens that follow `num_prefix` others -> (B, 1, 1, N), for N in all.
    (B, K, K) booleans give each token a row of its own -> (B, 1, N, N). The first token's row also
    serves for the prefix tokens.
    """
    bias = torch.zeros_like(valid, dtype=dtype).masked_fill(~valid, -torch.inf)
    bias = nn.functional.pad(bias, (num_prefix, 0))
    if valid.dim() == 2:
        return bias[:, None, None]
    return torch.cat([bias[:, :1].expand(-1, num_prefix, -1), bias], dim=1)[:, None]
