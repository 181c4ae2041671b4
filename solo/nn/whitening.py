"""Decorrelating the dimensions of a batch."""

import torch
from torch import Tensor, nn

from solo import distributed
from solo.nn.precision import full_precision


@full_precision
def whiten(rows: Tensor, shrinkage: float = 0.0) -> Tensor:
    """(..., N, D) rows with a mean of 0 and a covariance of 1, by Cholesky's factor."""
    centred = (rows - rows.mean(-2, keepdim=True)).double()
    covariance = centred.mT @ centred / (rows.shape[-2] - 1)
    # Without a floor, a collapsed batch has no factor.
    floor = 1e-9 * covariance.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None] + 1e-12
    identity = torch.eye(rows.shape[-1], device=rows.device, dtype=centred.dtype)
    covariance = (1 - shrinkage) * covariance + (shrinkage + floor) * identity
    factor, _ = torch.linalg.cholesky_ex(covariance)  # plain `cholesky` waits for the device
    return torch.linalg.solve_triangular(factor, centred.mT, upper=False).mT.to(rows.dtype)


class IterNorm(nn.Module):
    """Whitens groups of dimensions over the global batch, iteratively (Huang et al., 2019)."""

    running_mean: Tensor
    running_wm: Tensor

    def __init__(self, dim: int, groups: int = 64, iterations: int = 5, eps: float = 1e-5) -> None:
        super().__init__()
        width = -(-dim // groups)
        while dim % width:
            width //= 2
        self.iterations, self.eps = iterations, eps
        self.weight, self.bias = nn.Parameter(torch.ones(dim)), nn.Parameter(torch.zeros(dim))
        self.register_buffer("running_mean", torch.zeros(dim // width, 1, width))
        self.register_buffer("running_wm", torch.eye(width).repeat(dim // width, 1, 1))

    @full_precision
    def forward(self, x: Tensor) -> Tensor:
        mean, matrix = self.running_mean, self.running_wm
        if self.training:
            mean, matrix = self._statistics(self._grouped(distributed.gather(x)))
            self.running_mean.lerp_(mean.detach(), 0.1)
            self.running_wm.lerp_(matrix.detach(), 0.1)
        whitened = (self._grouped(x) - mean) @ matrix
        return whitened.transpose(0, 1).flatten(1) * self.weight + self.bias

    def _grouped(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (len(self.running_wm), -1)).transpose(0, 1)  # (G, N, width)

    def _statistics(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean = x.mean(1, keepdim=True)
        root = torch.eye(x.shape[2], device=x.device, dtype=x.dtype)
        covariance = (x - mean).mT @ (x - mean) / x.shape[1] + self.eps * root
        trace = covariance.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
        for _ in range(self.iterations):
            root = 1.5 * root - 0.5 * root @ root @ root @ covariance / trace
        return mean, root * trace.rsqrt()
