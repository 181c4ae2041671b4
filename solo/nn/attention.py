"""`nn.MultiheadAttention` with its dropout in a layer, which can then follow the sample."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class AttentionWithDropLayer(nn.MultiheadAttention):
    """torch draws the dropout of the attention weights inside its kernel. Here `attn_drop` does."""

    attn_drop: Any

    @classmethod
    def convert(cls, layer: Any, drop: nn.Module) -> None:
        """In place, so that the layer keeps its parameters, names and hooks."""
        layer.__class__ = cls
        layer.dropout = 0.0
        layer.attn_drop = drop

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        drops = self.training and self.attn_drop.p
        each_head = not average_attn_weights or drops
        output, weights = super().forward(
            query,
            key,
            value,
            key_padding_mask,
            need_weights=bool(need_weights or drops),
            attn_mask=attn_mask,
            average_attn_weights=not each_head,
            is_causal=is_causal,
        )
        if not drops:
            return output, weights
        weights = self.attn_drop(weights)  # (B, heads, L, S), or without B for a single sequence
        tokens_first = value.dim() == 3 and not self.batch_first
        values = self._values(value.transpose(0, 1) if tokens_first else value)
        attended = (weights.to(values.dtype) @ values).transpose(-3, -2).flatten(-2)
        output = self.out_proj(attended.transpose(0, 1) if tokens_first else attended)
        if not need_weights:
            return output, None
        return output, weights.mean(-3) if average_attn_weights else weights

    def _values(self, value: Tensor) -> Tensor:
        """From (B, S, D) inputs to each head's (B, heads, S, D / heads) values."""
        packed = self.in_proj_weight is not None
        weight = self.in_proj_weight[-self.embed_dim :] if packed else self.v_proj_weight
        bias = None if self.in_proj_bias is None else self.in_proj_bias[-self.embed_dim :]
        parts = [F.linear(value, weight, bias)]
        one_token = parts[0][..., :1, :]
        if self.bias_v is not None:
            parts.append(self.bias_v[0].expand_as(one_token))
        if self.add_zero_attn:
            parts.append(torch.zeros_like(one_token))
        return torch.cat(parts, -2).unflatten(-1, (self.num_heads, -1)).transpose(-3, -2)
