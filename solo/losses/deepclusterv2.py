import torch.nn.functional as F
from torch import Tensor

from solo import distributed
from solo.nn import full_precision


@full_precision
def deepclusterv2_loss_func(
    outputs: Tensor, assignments: Tensor, temperature: float = 0.1
) -> Tensor:
    """Classify (H, V, B, K) scores as (H, B) clusters; -1 is none (Caron et al., 2020)."""
    logits = outputs.flatten(1, -2) / temperature
    targets = assignments.to(outputs.device).repeat(1, logits.shape[1] // assignments.shape[1])
    # As rows, since torch promises no deterministic CUDA kernel for more dimensions.
    rows = logits.flatten(0, 1)
    losses = F.cross_entropy(rows, targets.flatten(), ignore_index=-1, reduction="none")
    losses = losses.view_as(targets)
    return distributed.share_of_mean(losses.sum(1), (targets != -1).sum(1)).mean()
