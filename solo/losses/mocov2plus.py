import torch
from torch import Tensor

from solo.nn import full_precision


@full_precision
def mocov2plus_loss_func(
    query: Tensor, key: Tensor, queue: Tensor, temperature: float = 0.1
) -> Tensor:
    """InfoNCE of unit (B, D) queries and keys against a (D, K) queue (He et al., 2020)."""
    logits = torch.cat([(query * key).sum(1, keepdim=True), query @ queue], dim=1) / temperature
    return -logits.log_softmax(1)[:, 0].mean()
