import torch
import torch.nn.functional as F
from torch import Tensor

from solo import distributed
from solo.nn import full_precision


@full_precision
def nnclr_loss_func(nn: Tensor, p: Tensor, temperature: float = 0.1) -> Tensor:
    """Each (B, D) neighbour must pick its own image's prediction (Dwibedi et al., 2021)."""
    candidates = distributed.gather(F.normalize(p, dim=-1))
    own = distributed.own_rows(torch.arange(len(candidates), device=p.device))
    return F.cross_entropy(F.normalize(nn, dim=-1) @ candidates.T / temperature, own)
