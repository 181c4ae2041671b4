import torch.nn.functional as F
from torch import Tensor

from solo.nn import full_precision


@full_precision
def simsiam_loss_func(p: Tensor, z: Tensor, simplified: bool = True) -> Tensor:
    """Minus the cosine of (N, D) predictions and targets (Chen and He, 2021).

    The targets `z` get no gradient. `simplified` is solo-learn's and changes nothing.
    """
    return -F.cosine_similarity(p, z.detach(), dim=-1).mean()
