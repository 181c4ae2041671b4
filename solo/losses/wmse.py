import torch.nn.functional as F
from torch import Tensor

from solo.nn import full_precision


@full_precision
def wmse_loss_func(z1: Tensor, z2: Tensor, simplified: bool = True) -> Tensor:
    """The squared distance between normalised, whitened (N, D) views (Ermolov et al., 2021).

    Both views get a gradient. `simplified` is solo-learn's and changes nothing.
    """
    return 2 - 2 * F.cosine_similarity(z1, z2, dim=-1).mean()
