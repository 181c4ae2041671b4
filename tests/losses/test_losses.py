"""Each loss against its paper's formula, written as plain loops."""

import pytest
import torch
import torch.nn.functional as F

from solo.losses import DINOLoss, byol_loss_func, simclr_loss_func


def randn(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(*shape, generator=generator, dtype=torch.float64, requires_grad=True)


def assert_same(ours, theirs, *inputs):
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        torch.autograd.grad(ours, inputs), torch.autograd.grad(theirs, inputs)
    )


@pytest.mark.parametrize("views", [2, 3])
def test_simclr(views):
    z, indexes = randn(4 * views, 5), torch.tensor([7, 1, 2**40, 3]).repeat(views)
    terms = []
    for i in range(len(z)):
        score = {
            j: (F.cosine_similarity(z[i], z[j], 0) / 0.3).exp() for j in range(len(z)) if j != i
        }
        positive = sum(s for j, s in score.items() if indexes[j] == indexes[i])
        terms.append(-(positive / sum(score.values())).log())
    assert_same(simclr_loss_func(z, indexes, 0.3), sum(terms) / len(terms), z)


def test_byol():
    p, z = randn(6, 5), randn(6, 5, seed=1)
    naive = sum((a / a.norm() - b / b.norm()).square().sum() for a, b in zip(p, z, strict=True)) / 6
    assert_same(byol_loss_func(p, z), naive, p)
    assert not byol_loss_func(p.detach(), z).requires_grad


@pytest.mark.parametrize("views", [2, 5])
def test_dino(views):
    loss = DINOLoss(7, 0.04, 0.07, 4, 10).double()
    center = torch.zeros(7, dtype=torch.float64)
    for epoch, temperature in ((0, 0.04), (1, 0.05), (3, 0.07), (8, 0.07)):
        student, teacher = randn(3 * views, 7, seed=epoch), randn(6, 7, seed=epoch + 50)
        terms = [
            -(((t - center) / temperature).softmax(1) * (s / 0.1).log_softmax(1)).sum(1).mean()
            for i, t in enumerate(teacher.detach().chunk(2))
            for j, s in enumerate(student.chunk(views))
            if i != j
        ]
        loss.epoch = epoch
        assert_same(loss(student, teacher), sum(terms) / len(terms), student)
        center = 0.9 * center + 0.1 * teacher.detach().mean(0)
        torch.testing.assert_close(loss.center[0], center)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("collapsed", [False, True])
@pytest.mark.parametrize(
    "loss",
    [
        lambda z: simclr_loss_func(z, torch.arange(4).repeat(2), 0.01),
        lambda z: byol_loss_func(z, z.flip(0)),
        lambda z: DINOLoss(5, 0.01, 0.01, 0, 1, student_temp=0.01)(z, z),
    ],
)
def test_losses_stay_finite(loss, collapsed, dtype):
    z = (torch.ones(8, 5) if collapsed else randn(8, 5).detach()).to(dtype).requires_grad_()
    with torch.autocast("cpu"):
        value = loss(z)
    value.backward()
    assert value.dtype == torch.float32 and value.isfinite() and z.grad.isfinite().all()
