"""The other losses and the layers that act like one, against formulas written as plain loops."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from solo import losses
from solo.nn import IterNorm, Queue, sinkhorn, whiten
from solo.nn.clustering import spherical_kmeans
from tests.losses.test_losses import assert_same, randn

shapes = pytest.mark.parametrize("shape", [(9, 4), (4, 9)], ids=["tall", "gram"])


def cosine(a, b):
    return a @ b / (a.norm() * b.norm())


def mean(terms):
    terms = list(terms)
    return sum(terms) / len(terms)


def picks(scores, right, temperature):
    weights = [(score / temperature).exp() for score in scores]
    return -(weights[right] / sum(weights)).log()


def other_dimensions(z):
    return itertools.permutations((z - z.mean(0)).T, 2)


@shapes
def test_barlow(shape):
    z1, z2 = randn(*shape), randn(*shape, seed=1)
    a, b = (F.batch_norm(z, None, None, training=True).T for z in (z1, z2))
    pairs = itertools.product(range(shape[1]), repeat=2)
    terms = [((a[i] * b[j]).mean() - int(i == j)) ** 2 * (1 if i == j else 0.3) for i, j in pairs]
    assert_same(losses.barlow_loss_func(z1, z2, 0.3, 0.7), 0.7 * sum(terms), z1, z2)


@shapes
@pytest.mark.parametrize("name", ["vicreg", "vibcreg"])
def test_vicreg_and_vibcreg(shape, name):
    (n, d), z1, z2 = shape, randn(*shape), randn(*shape, seed=1)
    naive = 2 * (z1 - z2).square().mean()
    for z in (z1, z2):
        naive = naive + 3 * mean(max(0, 1 - (column.var() + 1e-4).sqrt()) for column in z.T)
        if name == "vicreg":
            naive = naive + 5 * sum((a @ b / (n - 1)) ** 2 for a, b in other_dimensions(z)) / d
        else:
            naive = naive + 5 * sum(cosine(a, b) ** 2 for a, b in other_dimensions(z)) / d**2
    assert_same(getattr(losses, f"{name}_loss_func")(z1, z2, 2, 3, 5), naive, z1, z2)


@shapes
def test_all4ones_feature_loss(shape):
    z1, z2, k1, k2 = (randn(*shape, seed=seed) for seed in range(4))
    on, off = [], []
    for k, z in ((k1, z2), (k2, z1)):
        for i, j in itertools.product(range(shape[1]), repeat=2):
            (on if i == j else off).append((cosine(k[:, i], z[:, j]) - int(i == j)) ** 2)
    naive = 5 * mean(on).sqrt() + 5 * mean(off).sqrt()
    assert_same(losses.feature_loss_func(z1, z2, k1, k2), naive, z1, z2)


def test_simsiam_and_wmse():
    p, z = randn(5, 3), randn(5, 3, seed=1)
    assert_same(losses.simsiam_loss_func(p, z), -mean(map(cosine, p, z)), p)
    assert not losses.simsiam_loss_func(p.detach(), z).requires_grad
    assert_same(losses.wmse_loss_func(p, z), 2 - 2 * mean(map(cosine, p, z)), p, z)


@pytest.mark.parametrize(("name", "factor"), [("nnclr", 1), ("mocov3", 0.6)])
def test_contrast_within_the_batch(name, factor):
    a, b = randn(5, 3), randn(5, 3, seed=1)
    naive = factor * mean(picks([cosine(a[i], key) for key in b], i, 0.3) for i in range(5))
    assert_same(getattr(losses, f"{name}_loss_func")(a, b, 0.3), naive, a, b)


def test_supcon_averages_outside_the_logarithm():
    z, labels = randn(8, 3), [0, 1, 0, 2] * 2
    terms = []
    for i in range(8):
        others = [j for j in range(8) if j != i]
        scores = [cosine(z[i], z[j]) for j in others]
        terms.append(
            mean(picks(scores, n, 0.3) for n, j in enumerate(others) if labels[j] == labels[i])
        )
    assert_same(losses.supcon_loss_func(z, torch.tensor(labels), 0.3), mean(terms), z)


def test_losses_with_a_queue():
    q, k, queue = randn(5, 3), randn(5, 3, seed=1), randn(7, 3, seed=2).detach()
    naive = mean(picks([q[i] @ key for key in (k[i], *queue)], 0, 0.3) for i in range(5))
    assert_same(losses.mocov2plus_loss_func(q, k, queue.T, 0.3), naive, q, k)
    naive = mean(
        sum((-picks(queue @ b, j, 0.2)).exp() * picks(queue @ a, j, 0.3) for j in range(7))
        for a, b in zip(q, k.detach(), strict=True)
    )
    assert_same(losses.ressl_loss_func(q, k, queue, 0.3, 0.2), naive, q)


def test_swav():
    preds, codes = randn(3, 4, 5), randn(2, 4, 5, seed=1).detach().softmax(2)
    cases = [(t, s, b) for t in range(2) for s in range(3) for b in range(4) if s != t]
    naive = mean(
        sum(codes[t, b, k] * picks(preds[s, b], k, 0.3) for k in range(5)) for t, s, b in cases
    )
    assert_same(losses.swav_loss_func(list(preds), list(codes), 0.3), naive, preds)


def test_deepcluster():
    scores, clusters = randn(2, 3, 4, 5), torch.tensor([[0, -1, 4, 2], [-1, -1, 1, 1]])
    naive = mean(
        mean(picks(view[b], c, 0.3) for view in head for b, c in enumerate(own) if c >= 0)
        for head, own in zip(scores, clusters, strict=True)
    )
    assert_same(losses.deepclusterv2_loss_func(scores, clusters, 0.3), naive, scores)
    assert losses.deepclusterv2_loss_func(scores, clusters * 0 - 1) == 0


@pytest.mark.parametrize("normalised", [False, True])
def test_mae(normalised):
    images, pred, mask = (
        randn(2, 3, 4, 4).detach(),
        randn(2, 4, 12, seed=1),
        torch.tensor([[1, 0, 0, 1], [0, 1, 0, 0]]),
    )
    terms = []
    for b, patch in mask.nonzero():
        y, x = 2 * (patch // 2), 2 * (patch % 2)
        target = images[b, :, y : y + 2, x : x + 2].permute(1, 2, 0).flatten()
        if normalised:
            target = (target - target.mean()) / (target.var() + 1e-6).sqrt()
        terms.append((pred[b, patch] - target).square().mean())
    assert_same(losses.mae_loss_func(images, pred, mask, 2, normalised), mean(terms), pred)


def test_sinkhorn():
    scores = randn(12, 4).detach() / 10
    q = (scores / 0.05).exp()
    for _ in range(3):
        q = q / q.sum(0)
        q = q / q.sum(1, keepdim=True)
    torch.testing.assert_close(sinkhorn(scores), q)
    assert sinkhorn(scores, iterations=200).sum(0) == pytest.approx([3] * 4)


def test_whitening_layers():
    rows = randn(200, 4) @ (torch.eye(4) + 0.3).double() + 2
    torch.testing.assert_close(whiten(rows).T.cov(), torch.eye(4).double())
    layer = IterNorm(4, groups=2, iterations=12).double()
    for _ in range(120):
        trained = layer(rows)
    for group in trained.T.chunk(2):
        torch.testing.assert_close(
            group.cov(correction=0), torch.eye(2).double(), atol=1e-4, rtol=0
        )
    torch.testing.assert_close(layer.eval()(rows), trained, atol=1e-3, rtol=0)


def test_kmeans_finds_separate_groups():
    rows = F.normalize(torch.eye(3).repeat(5, 1) + 0.1 * randn(15, 3).detach(), dim=1)
    centroids, clusters = spherical_kmeans(rows, torch.cat([rows[:3], -rows[:1]]), 3)
    assert clusters.tolist() == [0, 1, 2] * 5
    torch.testing.assert_close(centroids[1], F.normalize(rows[1::3].sum(0), dim=0))
    assert torch.equal(centroids[3], -rows[0])


def test_the_queue_keeps_the_newest_rows_and_changes_between_steps_only():
    queue, pushed = Queue(5, 12), 0
    for count in (3, 3, 6):
        before, labels = queue.rows.clone(), torch.arange(pushed, pushed + count)
        queue.push(3 * torch.eye(12)[labels], labels)
        assert torch.equal(queue.rows, before)
        queue.finish_step()
        pushed += count
        assert set(queue.labels.tolist()) - {-1} == set(range(max(0, pushed - 5), pushed))
    rows, labels = queue.nearest(torch.eye(12)[[9]] + 0.1)
    assert labels.item() == 9 and torch.equal(rows[0, 0], torch.eye(12)[9])


def unit(z):
    return F.normalize(z.float(), dim=1).to(z.dtype)


HARD = {
    "barlow": lambda z: losses.barlow_loss_func(z, z.flip(0)),
    "vicreg": lambda z: losses.vicreg_loss_func(z, z.flip(0)),
    "vibcreg": lambda z: losses.vibcreg_loss_func(z, z.flip(0)),
    "all4one": lambda z: losses.feature_loss_func(z, z, z, z),
    "simsiam": lambda z: losses.simsiam_loss_func(z, z.flip(0)),
    "wmse": lambda z: losses.wmse_loss_func(whiten(z), whiten(z.flip(0))),
    "nnclr": lambda z: losses.nnclr_loss_func(z, z.flip(0), 0.01),
    "mocov3": lambda z: losses.mocov3_loss_func(z, z.flip(0), 0.01),
    "supcon": lambda z: losses.supcon_loss_func(z, torch.arange(8) % 2, 0.01),
    "mocov2plus": lambda z: losses.mocov2plus_loss_func(unit(z), unit(z), unit(z).T, 0.01),
    "ressl": lambda z: losses.ressl_loss_func(unit(z), unit(z), unit(z), 0.01, 0.01),
    "swav": lambda z: losses.swav_loss_func([unit(z)] * 2, [sinkhorn(unit(z), 0.01)] * 2, 0.01),
    "deepclusterv2": lambda z: losses.deepclusterv2_loss_func(
        z[None, None], torch.zeros(1, 8).long(), 0.01
    ),
    "mae": lambda z: losses.mae_loss_func(z.view(8, 3, 2, 2), z[:, None], torch.ones(8, 1), 2),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("collapsed", [False, True])
@pytest.mark.parametrize("name", HARD)
def test_losses_stay_finite(name, collapsed, dtype):
    z = (torch.ones(8, 12) if collapsed else randn(8, 12).detach()).to(dtype).requires_grad_()
    with torch.autocast("cpu", torch.float16):
        value = HARD[name](z)
    value.backward()
    assert value.isfinite() and z.grad.isfinite().all()
