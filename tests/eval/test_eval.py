import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier

from solo.eval import effective_rank, embedding_std, knn, knn_accuracy
from solo.eval.probe import summary, tally


@pytest.mark.parametrize(
    ("distance", "weights"),
    [("cosine", lambda d: np.exp((1 - d) / 0.07)), ("euclidean", lambda d: 1 / (d + 1e-5))],
)
def test_knn_agrees_with_scikit_learn(distance, weights, monkeypatch):
    monkeypatch.setattr(knn, "_QUERIES", 64)
    monkeypatch.setattr(knn, "_BANK_ROWS", 97)
    torch.manual_seed(0)
    labels = torch.randint(8, (700,))
    feats = (torch.randn(8, 6)[labels] + torch.randn(700, 6)).double()
    reference = KNeighborsClassifier(20, weights=weights, metric=distance).fit(
        feats[:400], labels[:400]
    )
    top1, top5 = knn_accuracy(
        feats[:400], labels[:400], feats[400:], labels[400:], distance=distance
    )
    assert top1 == pytest.approx(100 * reference.score(feats[400:], labels[400:]))
    assert top1 < top5 < 100


def test_the_probe_counts_only_labelled_rows():
    logits = torch.tensor([[6.0, 5, 4, 3, 2, 1]]).repeat(4, 1)
    loss, top1, top5 = summary(tally(logits, torch.tensor([0, 4, 5, -1])))
    assert (top1, top5) == pytest.approx((100 / 3, 200 / 3))
    assert loss == pytest.approx(float(logits[0].logsumexp(0) - 3))


def test_signs_of_collapse():
    assert effective_rank(torch.eye(9)[:5]) == pytest.approx(5)
    assert effective_rank(torch.ones(9, 4)) == pytest.approx(1, abs=1e-4)
    assert embedding_std(torch.ones(9, 4)) == 0
    assert embedding_std(torch.randn(5000, 16)) == pytest.approx(0.25, abs=0.005)
