import math

import torch.nn.functional as F
from torch import Tensor

from solo.nn import full_precision


@full_precision
def distill_loss_func(student: Tensor, teacher: Tensor) -> Tensor:
    """1 minus the cosine, of (B, D) features or of (B, L, D) patches on square grids. The
    teacher's grid is resized to the student's."""
    teacher = teacher.detach()
    if student.dim() == 3 and student.shape[1] != teacher.shape[1]:
        planes = teacher.mT.unflatten(2, (math.isqrt(teacher.shape[1]), -1))
        planes = F.interpolate(
            planes, math.isqrt(student.shape[1]), mode="bilinear", antialias=True
        )
        teacher = planes.flatten(2).mT
    return 1 - F.cosine_similarity(student, teacher, dim=-1).mean()
