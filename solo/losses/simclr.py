import torch
import torch.nn.functional as F
from torch import Tensor

from solo import distributed
from solo.nn import full_precision


@full_precision
def simclr_loss_func(z: Tensor, indexes: Tensor, temperature: float = 0.1) -> Tensor:
    """NT-Xent (Chen et al., 2020) for (N, D) projections of all views.

    Rows with the same number in `indexes` (N,) are views of one image. With more than two views,
    an anchor's positives share the numerator.
    """
    z = F.normalize(z, dim=-1)
    all_z, all_indexes = distributed.gather_labelled(z, indexes)
    columns = torch.arange(len(all_z), device=z.device)
    itself = distributed.own_rows(columns)[:, None] == columns
    logits = (z @ all_z.T / temperature).masked_fill(itself, -torch.inf)
    positives = logits.masked_fill(indexes[:, None] != all_indexes, -torch.inf)
    return (logits.logsumexp(1) - positives.logsumexp(1)).mean()
