import torch
import torch.nn.functional as F
from torch import Tensor, nn

from solo import distributed, schedules
from solo.nn import full_precision


class DINOLoss(nn.Module):
    """Cross-entropy between a centred, sharpened teacher and a student (Caron et al., 2021).

    Called alone, it takes the teacher's temperature from `self.epoch` and moves the centre in each
    call. With `defer_center`, the centre waits for `finish_step`, so that all parts of an
    accumulated batch see the same one.
    """

    center: Tensor

    def __init__(
        self,
        num_prototypes: int,
        warmup_teacher_temp: float = 0.04,
        teacher_temp: float = 0.07,
        warmup_teacher_temp_epochs: float = 0,
        num_epochs: int | None = None,  # solo-learn's; the schedule does not need it
        student_temp: float = 0.1,
        num_large_crops: int = 2,
        center_momentum: float = 0.9,
        defer_center: bool = False,
    ) -> None:
        super().__init__()
        self.epoch = 0
        self.warmup = warmup_teacher_temp, teacher_temp, warmup_teacher_temp_epochs
        self.student_temp, self.num_large_crops = student_temp, num_large_crops
        self.center_momentum, self.defer_center = center_momentum, defer_center
        self.register_buffer("center", torch.zeros(1, num_prototypes))
        self._seen: Tensor | None = None  # the sum of the teacher's rows, and then their count

    @full_precision
    def forward(
        self, student_output: Tensor, teacher_output: Tensor, teacher_temp: float | None = None
    ) -> Tensor:
        """Logits of one view after another: (V·B, K) and, for the large crops, (G·B, K)."""
        if teacher_temp is None:
            start, end, epochs = self.warmup
            share = schedules.linear(0, 1, self.epoch, max(epochs - 1, min(epochs, 1)))
            teacher_temp = start + share * (end - start)
        teacher_output, large = teacher_output.detach(), self.num_large_crops
        targets = F.softmax((teacher_output - self.center) / teacher_temp, dim=-1)
        targets = targets.unflatten(0, (large, -1))
        log_p = F.log_softmax(student_output / self.student_temp, dim=-1)
        log_p = log_p.unflatten(0, (-1, targets.shape[1]))
        # All pairs of a teacher's and a student's view, less those of a view with itself.
        total = (targets * log_p[:large]).sum() - (targets.sum(0) * log_p.sum(0)).sum()
        self.update_center(teacher_output)
        return total / (large * (len(log_p) - 1) * targets.shape[1])

    @torch.no_grad()
    def update_center(self, teacher_output: Tensor) -> None:
        seen = F.pad(teacher_output.sum(0), (0, 1), value=len(teacher_output))
        self._seen = seen if self._seen is None else self._seen + seen
        if not self.defer_center:
            self.finish_step()

    @torch.no_grad()
    def finish_step(self) -> None:
        if self._seen is not None:
            seen, self._seen = distributed.all_sum(self._seen), None
            mean = seen[:-1] / seen[-1]
            self.center = self.center + (1 - self.center_momentum) * (mean - self.center)
