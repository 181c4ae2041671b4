import torch.nn.functional as F
from torch import Tensor

from solo.losses.barlow import gather_views
from solo.nn import full_precision


@full_precision
def frossl_loss_func(z: Tensor, invariance_weight: float = 1.0) -> Tensor:
    """For (V, B, D) `z`: the log of each view's squared Frobenius norm of covariance, which is
    least when all directions are used alike, and the views' spread (Skean et al., 2024)."""
    z = F.normalize(gather_views(z), dim=1)
    views, images, width = z.shape
    gram = z.mT @ z if images > width else z @ z.mT  # both have the same norm
    concentration = (gram / width).square().sum((1, 2)).log().sum()
    spread = (z - z.mean(0)).square().sum() * views / images
    return concentration + invariance_weight * spread
