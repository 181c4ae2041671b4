import torch.nn.functional as F
from torch import Tensor

from solo.nn import full_precision


@full_precision
def ijepa_loss_func(predicted: Tensor, target: Tensor) -> Tensor:
    """Smooth L1 to the teacher's standardised (..., D) patch features (Assran et al., 2023)."""
    return F.smooth_l1_loss(predicted, F.layer_norm(target.detach(), target.shape[-1:]))
