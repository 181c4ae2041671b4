"""The losses over many views, regions and patches, against formulas written as plain loops."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from solo import losses
from solo.losses.mmcr import nuclear_norm
from tests.losses.test_more_losses import cosine, mean
from tests.methods.test_masked import agree, randn


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("sigma", [None, 0.5])
def test_dcl(sigma):
    z = randn(2, 5, 4)
    pairs = torch.stack([cosine(a, b) for a, b in zip(*z, strict=True)])
    weights = 2 - 5 * (pairs.detach() / sigma).softmax(0) if sigma else torch.ones(5)
    terms = []
    for view, i in itertools.product(range(2), range(5)):
        others = [cosine(z[view, i], z[v, j]) for v in range(2) for j in range(5) if j != i]
        terms.append((torch.stack(others) / 0.1).logsumexp(0) - weights[i] * pairs[i] / 0.1)
    agree(losses.dcl_loss_func(*z, 0.1, sigma), mean(terms), z)


@pytest.mark.parametrize("shape", [(3, 9, 4), (2, 4, 9)])
def test_frossl(shape):
    z = randn(*shape)
    unit = z / z.norm(dim=1, keepdim=True)
    expected = 0
    for view in unit:
        spectrum = torch.linalg.svdvals(view).square()
        expected += (spectrum / spectrum.sum()).square().sum().log()
        expected += 1.4 * len(z) * (view - unit.mean(0)).square().sum(1).mean()
    agree(losses.frossl_loss_func(z, 1.4), expected, z)


@pytest.mark.parametrize("shape", [(9, 4), (4, 9), (3, 2, 5), (64, 64)])
def test_the_nuclear_norm_needs_no_svd(shape):
    x = randn(*shape)
    agree(nuclear_norm(x).sum(), torch.linalg.svdvals(x).sum(), x)


def test_the_nuclear_norm_of_a_collapsed_batch_is_finite():
    for x in (torch.zeros(6, 4), torch.ones(6, 4)):
        x.requires_grad_()
        assert nuclear_norm(x).item() == pytest.approx(x.norm().item(), abs=1e-4)
        assert torch.autograd.grad(nuclear_norm(x), x)[0].isfinite().all()


def test_mmcr():
    z, teacher = randn(2, 6, 4), randn(2, 6, 4)
    unit = F.normalize(z, dim=2)
    centroids = (unit.sum(0) + F.normalize(teacher, dim=2).sum(0)) / 4
    own = mean(torch.linalg.svdvals(unit[:, i]).sum() for i in range(6))
    agree(losses.mmcr_loss_func(z, teacher, 0.3), 0.3 * own - centroids.svd().S.sum(), z)


@pytest.mark.parametrize("exponent", [0, 0.25])
def test_msn(exponent):
    student, teacher = randn(3, 6, 5), randn(6, 5).detach()
    p = (student / 0.5).softmax(2)
    targets = (teacher / 0.2).softmax(1)
    for _ in range(2):
        targets = F.normalize(F.normalize(targets, p=1, dim=0), p=1, dim=1)
    prior = F.normalize(torch.arange(1, 6).double() ** -exponent, p=1, dim=0)
    used = p.mean((0, 1))
    expected = -(targets * p.log()).sum(2).mean() + 2 * (used * (used / prior).log()).sum()
    agree(losses.msn_loss_func(student, teacher, 0.5, 0.2, 2, 2.0, exponent), expected, student)


def test_tico_remembers_the_covariance():
    loss = losses.TiCoLoss(4, beta=0.6, rho=3.0).double()
    covariance = 0
    for _ in range(3):
        z, teacher = randn(6, 4), randn(6, 4)
        unit = F.normalize(z, dim=1)
        covariance = 0.6 * covariance + 0.4 * mean(row.outer(row) for row in unit.detach())
        terms = [3 * a @ covariance @ a - cosine(a, b) for a, b in zip(unit, teacher, strict=True)]
        agree(loss(z, teacher), 1 + mean(terms), z)
        loss.finish_step()


def test_visreg_is_least_for_a_standard_gaussian():
    directions = F.normalize(torch.randn(32, 4), dim=1)
    normal = torch.randn(1, 4000, 4)
    assert losses.visreg_loss_func(normal, directions) < 0.005
    assert losses.visreg_loss_func(normal + 2, directions).item() == pytest.approx(4, abs=0.1)
    assert losses.visreg_loss_func(3 * normal, directions).item() == pytest.approx(4, abs=0.2)
    two_points = normal[..., :1].sign()  # has the right mean and scale
    shape = losses.visreg_loss_func(two_points, torch.ones(1, 1)).item()
    assert shape == pytest.approx(2 - 2 * math.sqrt(2 / math.pi), abs=0.01)


def test_smog_moves_only_the_groups_with_members():
    loss = losses.SMoGLoss(9, 4, beta=0.7).double()
    before = loss.groups.clone()
    z, p, teacher = randn(5, 4), randn(5, 4), randn(5, 4)
    nearest = (z @ before.T).argmax(1)
    groups = [
        0.7 * group + 0.3 * z[nearest == k].mean(0) if k in nearest else group
        for k, group in enumerate(before)
    ]
    logits = torch.stack([torch.stack([cosine(row, group) for group in groups]) for row in p])
    agree(loss(z, p, teacher), F.cross_entropy(logits / 0.1, (teacher @ before.T).argmax(1)), z, p)
    assert torch.equal(loss.groups, before)
    loss.finish_step()
    torch.testing.assert_close(loss.groups, torch.stack(groups))


def test_densecl_pairs_patches_by_the_backbones_features():
    query, key, feats = randn(2, 5, 4), randn(2, 5, 4), randn(2, 5, 30)
    order = torch.tensor([3, 0, 4, 1, 2])
    queue = F.normalize(randn(4, 7), dim=0)
    terms = []
    for image, place in itertools.product(range(2), range(5)):
        own = query[image, order[place]]
        logits = torch.stack([cosine(own, k) for k in (key[image, place], *queue.T)])
        terms.append(-(logits / 0.2).log_softmax(0)[0])
    agree(losses.densecl_loss_func(query, key, feats, feats[:, order], queue), mean(terms), query)


def test_detcon():
    p, z = randn(3, 2, 4, 5), randn(3, 2, 4, 5)
    regions = torch.randint(0, 4, (3, 2, 4))
    places = list(itertools.product(range(3), range(2), range(4)))
    expected = 0
    for anchor in places:
        same = [c for c in places if c[0] == anchor[0] and regions[c] == regions[anchor]]
        copies = [c for c in same if c[1] == anchor[1]]
        scores = {c: cosine(p[anchor], z[c]) / 0.1 for c in places if c not in copies}
        total = torch.stack(list(scores.values())).logsumexp(0)
        if len(same) > len(copies):
            expected += mean(total - scores[c] for c in same if c not in copies) / len(copies)
    agree(losses.detcon_loss_func(p, z, regions), expected / 12, p)


def test_vicregl():
    patches = [randn(6, 4, 3), randn(6, 4, 3)]
    positions = [100 * randn(6, 4, 2).detach() for _ in patches]

    def matched(one, other, points, count):
        distances, nearest = torch.cdist(points[one], points[other]).min(2)
        best = distances.argsort(1)[:, :count].sort(1).values
        images = torch.arange(6)
        return mean(
            losses.vicreg_loss_func(
                patches[one][images, k], patches[other][images, nearest[images, k]], 25, 12.5, 0.5
            )
            for k in best.T
        )

    expected = mean(
        matched(one, 1 - one, patches, 4) + matched(one, 1 - one, positions, count)
        for one in range(2)
        for count in (3, 2)
    )
    ours = losses.vicregl_local_loss_func(patches, positions, 2, [3, 2], losses.VICWeights())
    agree(ours, expected, *patches)
    z = randn(2, 6, 3)
    whole = losses.vicregl_global_loss_func(z, 2, losses.VICWeights())
    agree(whole, losses.vicreg_loss_func(*z, 25, 12.5, 0.5), z)


def test_capis_clusters_cannot_stand_for_a_position():
    student, teacher = randn(6, 2, 5), 0.1 * randn(6, 4, 5)
    predicted = torch.tensor([[3, 1]] * 6)
    by_position = teacher + torch.randn(4, 5)
    plain, shifted = (
        losses.capi_loss_func(student, t, predicted)[0] for t in (teacher, by_position)
    )
    agree(plain, shifted, student)
