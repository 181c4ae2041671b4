import torch.nn.functional as F
from torch import Tensor

from solo.nn import full_precision


@full_precision
def byol_loss_func(p: Tensor, z: Tensor, simplified: bool = True) -> Tensor:
    """The squared distance between normalised (N, D) predictions and targets (Grill et al., 2020).

    The targets `z` get no gradient. `simplified` is solo-learn's and changes nothing.
    """
    return 2 - 2 * F.cosine_similarity(p, z.detach(), dim=-1).mean()
