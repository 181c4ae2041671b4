"""Two numbers that fall when a network starts to give all images the same features."""

import torch
import torch.nn.functional as F
from torch import Tensor


def embedding_std(feats: Tensor) -> float:
    """The standard deviation over (N, D) unit-length rows, averaged over D.

    Rows spread evenly over the sphere give 1/√D, and equal rows give 0.
    """
    return float(F.normalize(feats, dim=1).std(dim=0).mean())


def effective_rank(feats: Tensor) -> float:
    """RankMe (Garrido et al., 2023): exp of the entropy of the singular values, 1 to min(N, D)."""
    values = torch.linalg.svdvals(feats)
    shares = values / values.sum().clamp(min=1e-30)
    return float(torch.special.entr(shares).sum().exp())
