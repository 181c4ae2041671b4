import math

import torch.nn.functional as F
from torch import Tensor

from solo.nn import full_precision
from solo.nn.tokens import Grid


@full_precision
def distill_loss_func(
    student: Tensor, teacher: Tensor, grids: tuple[Grid, Grid] | None = None
) -> Tensor:
    """1 minus the cosine, of (B, D) features or of (B, L, D) patches.

    The teacher's grid is resized to the student's. `grids` has both, unless they are square.
    """
    teacher = teacher.detach()
    if student.dim() == 3 and student.shape[1] != teacher.shape[1]:
        ours, theirs = grids or [(math.isqrt(x.shape[1]),) * 2 for x in (student, teacher)]
        planes = teacher.mT.unflatten(2, theirs)
        planes = F.interpolate(planes, ours, mode="bilinear", antialias=True)
        teacher = planes.flatten(2).mT
    return 1 - F.cosine_similarity(student, teacher, dim=-1).mean()
