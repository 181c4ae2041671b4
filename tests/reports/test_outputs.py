"""The map of the embeddings, and the guard on a report's file."""

import shutil
from pathlib import Path

import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.manifold import trustworthiness

import solo
from solo.reports.embedding_map import snapped, tsne
from tests.support import ROOT


def test_the_map_keeps_neighbours_together():
    digits = load_digits().data[:200]
    points = tsne(torch.from_numpy(digits))
    cells = snapped(points, 21, 13)
    assert trustworthiness(digits, points) > 0.98
    assert trustworthiness(digits, torch.tensor(cells)) > 0.95
    assert len(set(cells)) == 200 and all(0 <= y < 13 and 0 <= x < 21 for y, x in cells)


@pytest.mark.parametrize("feats", [torch.ones(9, 4), torch.eye(2), torch.eye(2).repeat(5, 1)])
def test_a_map_of_collapsed_features_has_a_cell_for_each(feats):
    assert len(set(snapped(tsne(feats), 5, 4))) == len(feats)


def test_a_report_replaces_only_a_report():
    sweep = shutil.copytree(ROOT / "tests/released/files/sweep", "sweep")
    Path("mine.html").write_text("<html>notes</html>")
    for out, message in (("mine.html", "not on record"), ("r" * 300 + ".html", "too long")):
        with pytest.raises(solo.ConfigError, match=message):
            solo.report(sweep, out)
    assert Path("mine.html").read_text() == "<html>notes</html>"
    assert solo.report(sweep, "r.html") == solo.report(sweep, "r.html")
