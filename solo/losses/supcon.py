from torch import Tensor

from solo.losses.simclr import contrast
from solo.nn import full_precision


@full_precision
def supcon_loss_func(z: Tensor, targets: Tensor, temperature: float = 0.1) -> Tensor:
    """Supervised contrast of (N, D) projections of all views (Khosla et al., 2020).

    The mean over an anchor's positives stands outside the logarithm, as the paper recommends.
    """
    log_p, positive = contrast(z, targets, temperature)
    return -(log_p.masked_fill(~positive, 0).sum(1) / positive.sum(1).clamp(min=1)).mean()
