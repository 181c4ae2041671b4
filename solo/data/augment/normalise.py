"""From pixel values of 0 to 255 to what the network takes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from solo.data.augment import kernels


@dataclass
class Normaliser:
    """`pixels * scale + shift`, with one value of each for every channel."""

    scale: Tensor
    shift: Tensor

    @classmethod
    def of(
        cls, mean: list[float], std: list[float], device: torch.device, dtype: torch.dtype
    ) -> "Normaliser":
        """`mean` and `std` are on a scale of 0 to 1."""
        means = torch.tensor(mean, dtype=torch.float64)
        stds = torch.tensor(std, dtype=torch.float64)
        scale = 1 / (255 * stds)
        shift = -means / stds
        return cls(scale.to(device, dtype), shift.to(device, dtype))

    def __call__(self, pixels: Tensor) -> Tensor:
        """(B, H, W, C) -> a new, contiguous tensor of that shape."""
        _, _, width, channels = pixels.shape
        lines = pixels.reshape(-1, width * channels)
        if not pixels.is_cpu:
            return torch.addcmul(self.shift, lines.view(pixels.shape), self.scale).contiguous()
        # Whole rows of pixels at a time, since broadcasting over three channels is slow on a CPU.
        scale = self.scale.repeat(width)
        shift = self.shift.repeat(width)
        if lines.dtype == torch.uint8 and scale.dtype == torch.float32:
            result = torch.empty(lines.shape, dtype=scale.dtype)
            kernels.normalise(lines.numpy(), scale.numpy(), shift.numpy(), result.numpy())
        else:
            result = (lines * scale).add_(shift)
        return result.view(pixels.shape)
