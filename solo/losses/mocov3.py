from torch import Tensor

from solo.losses.nnclr import nnclr_loss_func


def mocov3_loss_func(query: Tensor, key: Tensor, temperature: float = 0.2) -> Tensor:
    """Each (B, D) query must pick its own image's key in the batch (Chen et al., 2021)."""
    return 2 * temperature * nnclr_loss_func(query, key, temperature)
