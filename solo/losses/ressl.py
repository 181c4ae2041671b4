import torch.nn.functional as F
from torch import Tensor

from solo.nn import full_precision


@full_precision
def ressl_loss_func(
    q: Tensor, k: Tensor, queue: Tensor, temperature_q: float = 0.1, temperature_k: float = 0.04
) -> Tensor:
    """Match the sharper similarities of (B, D) `k` to a (K, D) queue (Zheng et al., 2021)."""
    targets = (k @ queue.T / temperature_k).detach().softmax(1)
    return F.cross_entropy(q @ queue.T / temperature_q, targets)
