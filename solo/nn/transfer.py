"""Copying small values from the host to the device."""

from typing import Any

import torch
from torch import Tensor


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Numbers or an array as a tensor on `device`, without waiting for the work queued there."""
    tensor = torch.tensor(values, dtype=dtype)
    if device.type == "cuda":
        tensor = tensor.pin_memory()  # a copy from pageable memory may wait
    return tensor.to(device, non_blocking=True)
