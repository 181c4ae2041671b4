"""`scheduler.name: reduce`, the one schedule that depends on results and so has state."""

import math

import torch
from torch import Tensor, nn


class Plateau(nn.Module):
    """Divides the learning rate by 10 once more than ten validations have not lowered the loss."""

    factor = 1.0  # on the learning rate
    best = math.inf  # the lowest validation loss so far
    waited = 0.0  # validations since then

    def observe(self, loss: float) -> None:
        if loss < self.best * (1 - 1e-4):
            self.best = loss
            self.waited = 0
        else:
            self.waited += 1
        if self.waited > 10:
            self.factor /= 10
            self.waited = 0

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.factor, min(self.best, 1e30), self.waited], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.factor, self.best, self.waited = state.tolist()
