import torch
import torch.nn.functional as F
from torch import Tensor

from solo import distributed
from solo.nn import full_precision


def contrast(z: Tensor, labels: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """For this rank's (N, D) rows against those of all ranks: the log-probability of picking each
    other row, and which of those have the same label."""
    z = F.normalize(z, dim=-1)
    all_z, all_labels = distributed.gather_labelled(z, labels)
    columns = torch.arange(len(all_z), device=z.device)
    itself = distributed.own_rows(columns)[:, None] == columns
    log_p = (z @ all_z.T / temperature).masked_fill(itself, -torch.inf).log_softmax(1)
    return log_p, (labels[:, None] == all_labels) & ~itself


@full_precision
def simclr_loss_func(z: Tensor, indexes: Tensor, temperature: float = 0.1) -> Tensor:
    """NT-Xent (Chen et al., 2020) for (N, D) projections of all views.

    Rows with the same number in `indexes` (N,) are views of one image. With more than two views,
    an anchor's positives share the numerator.
    """
    log_p, positive = contrast(z, indexes, temperature)
    return -log_p.masked_fill(~positive, -torch.inf).logsumexp(1).mean()
