import torch
from torch import Tensor

from solo import distributed
from solo.nn import full_precision


@full_precision
def sigreg_loss_func(z: Tensor, directions: Tensor, knots: int = 17) -> Tensor:
    """How far each view's global batch is from a standard Gaussian (Balestriero and LeCun, 2025).

    It is the Epps-Pulley statistic of (V, B, D) `z` along (M, D) unit `directions`, averaged.
    """
    t = torch.linspace(0, 3, knots, device=z.device, dtype=z.dtype)  # the integrand is even
    gaussian = torch.exp(-t.square() / 2)
    angles = (z @ directions.to(z.dtype).T)[..., None] * t  # (V, B, M, knots)
    count = z.shape[1] * distributed.world_size()
    sums = torch.stack([angles.cos().sum(1), angles.sin().sum(1)])
    real, imaginary = distributed.all_sum(sums) / count
    error = ((real - gaussian).square() + imaginary.square()) * gaussian
    return 2 * count * torch.trapezoid(error, t).mean()


@full_precision
def invariance_loss_func(z: Tensor, num_global_views: int) -> Tensor:
    """The mean squared distance of (V, B, D) `z` from the mean of its global views."""
    return (z - z[:num_global_views].mean(0)).square().mean()
