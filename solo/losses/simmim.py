from torch import Tensor

from solo import distributed
from solo.losses.mae import patchify
from solo.nn import full_precision


@full_precision
def simmim_loss_func(imgs: Tensor, pred: Tensor, mask: Tensor, patch_size: int) -> Tensor:
    """The absolute error of `pred` on the patches where (B, L) `mask` is 1 (Xie et al., 2022)."""
    errors = (pred - patchify(imgs, patch_size)).abs().mean(-1)
    return distributed.share_of_mean((errors * mask).sum(), mask.sum())
