"""Teachers that follow a student as an exponential moving average."""

import copy

import torch
from torch import nn

from solo import distributed
from solo.nn.dropout import remove_dropout


def teacher_of(student: nn.Module) -> nn.Module:
    """A copy without gradients or drop-path. It uses batch statistics and keeps its own buffers."""
    teacher = copy.deepcopy(student).requires_grad_(False)
    remove_dropout(teacher)
    return teacher


@torch.no_grad()
def follow(pairs: list[tuple[nn.Module, nn.Module]], tau: float) -> None:
    """teacher = tau · teacher + (1 - tau) · student, for each (student, teacher)."""
    students, teachers = (
        [distributed.local(p) for pair in pairs for p in pair[side].parameters()] for side in (0, 1)
    )
    if teachers:
        torch._foreach_lerp_(teachers, students, 1 - tau)
