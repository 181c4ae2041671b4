from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from solo.batch import cross_view_pairs
from solo.nn.precision import widened


def swav_loss_func(
    preds: Sequence[Tensor], assignments: Sequence[Tensor], temperature: float = 0.1
) -> Tensor:
    """Predict each large view's (B, K) assignment from every other view (Caron et al., 2020)."""
    log_p = [F.log_softmax(widened(scores) / temperature, dim=1) for scores in preds]
    terms = [-(p * q).sum(1).mean() for p, q in cross_view_pairs(log_p, assignments)]
    return torch.stack(terms).mean()
