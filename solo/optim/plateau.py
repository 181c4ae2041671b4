"""`scheduler.name: reduce`, the one schedule that depends on results and so has state."""

import math

import torch
from torch import Tensor, nn


class Plateau(nn.Module):
    """Cuts the rate to a tenth once validation's loss has not fallen for more than ten times."""

    factor, best, waited = 1.0, math.inf, 0.0

    def observe(self, loss: float) -> None:
        improved = loss < self.best * (1 - 1e-4)
        self.best, self.waited = (loss, 0) if improved else (self.best, self.waited + 1)
        if self.waited > 10:
            self.factor, self.waited = self.factor / 10, 0

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.factor, min(self.best, 1e30), self.waited], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.factor, self.best, self.waited = state.tolist()
