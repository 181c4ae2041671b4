"""The bank, the threshold, the near-duplicates and the pixels' AUROC, each by itself."""

import numpy as np
import pytest
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

from solo.data.decode.masks import Mask
from solo.data.sources.base import ArraySource
from solo.errors import ConfigError
from solo.eval.intervals import Jackknife
from solo.evaluation.anomaly import bank, masks, threshold
from solo.evaluation.anomaly.labels import good_classes
from solo.evaluation.anomaly.near_duplicates import glance_at, joined, near_duplicates
from solo.inference.anomaly import PatchScores
from tests.support import photo

CPU = torch.device("cpu")


def test_the_bank_covers_nearly_as_well_as_the_exact_greedy_choice():
    patches = np.random.default_rng(0).normal(size=(3000, 6)).astype(np.float32)
    distances = cdist(patches, patches[:1])[:, 0]
    for _ in range(99):
        distances = np.minimum(distances, cdist(patches, patches[[distances.argmax()]])[:, 0])
    ours = bank.coreset(torch.from_numpy(patches), 100)
    radius = cdist(patches, ours).min(1).max()
    assert len(ours) == 100
    assert radius < 1.15 * distances.max() < cdist(patches, patches[:100]).min(1).max()


def test_a_long_stream_keeps_a_rare_patch_in_a_bounded_buffer(monkeypatch):
    patches = torch.randn(60_000, 4, generator=torch.Generator().manual_seed(0))
    patches[5] = 30
    sizes = []
    coreset = bank.coreset
    monkeypatch.setattr(bank, "coreset", lambda x, n: sizes.append(len(x)) or coreset(x, n))
    first, second = (bank.build_bank(patches.split(cut), 64, CPU) for cut in (777, 25_000))
    assert torch.equal(first, second) and len(first) == 64
    assert (first == 30).all(1).any()
    assert max(sizes) < 20_000


def test_equal_patches_are_kept_once_and_give_finite_scores():
    patches = bank.build_bank([torch.ones(5000, 3)], 64, CPU)
    network = PatchScores(torch.nn.Identity(), patches, bank.spacing_of(patches))
    same, other = network(torch.tensor([[[1.0, 1, 1], [1, 1, 0]]]))[0].tolist()
    assert len(patches) == 1 and same == 0 and 0 < other < np.inf


def test_patch_scores_equal_a_plain_calculation():
    random = np.random.default_rng(0)
    good, new = random.normal(size=(300, 5)), random.normal(size=(40, 5))
    spacing = np.sort(cdist(good, good))[:, 1:11].mean(1)
    distances = cdist(new, good)
    expected = []
    for row, order in zip(distances, distances.argsort(), strict=True):
        near = order[:20]
        weights = row[order[20]] - row[near]
        expected.append(row.min() * np.average(row[near] / spacing[near], weights=weights))
    patches = torch.from_numpy(good)
    network = PatchScores(torch.nn.Identity(), patches, bank.spacing_of(patches))
    np.testing.assert_allclose(network(torch.from_numpy(new)[None])[0], expected, rtol=1e-4)


@pytest.mark.parametrize(("parts", "most_images"), [(19, 1), (30, 1), (60, 1), (19, 3), (45, 6)])
def test_the_threshold_keeps_to_its_rate(parts, most_images):
    """Scores are uniform, so a threshold t has exactly 1 - t false alarms."""
    random = np.random.default_rng(parts)
    rates = []
    for _ in range(1500):
        numbers = np.repeat(np.arange(parts), random.integers(1, most_images + 1, parts))
        rates.append(1 - threshold.threshold_for(random.random(parts)[numbers], numbers, 0.05))
    assert np.mean(rates) == pytest.approx(int(0.05 * (parts + 1) + 1e-9) / (parts + 1), abs=0.003)
    assert threshold.parts_needed(0.05) == 19


def test_exposures_are_found_and_equal_parts_are_not():
    outline = photo(48, 48, seed=999).astype(float)
    parts = [0.7 * outline + 0.3 * photo(48, 48, seed) for seed in range(60)]
    darker = [0.6 * np.roll(part, 1, 0) for part in parts[:10]]
    images = np.stack([*parts, *darker]).astype(np.uint8)
    slopes = glance_at(ArraySource("parts", images, [0] * 70, ["good"]), "--train").slopes
    clear, likely = near_duplicates(slopes)
    true = {(n, 60 + n) for n in range(10)}
    assert {(a, b) for a, b in clear.tolist() if a < b} <= true
    assert true <= {*map(tuple, likely.tolist())}
    assert not len(near_duplicates(slopes[:60])[1])


@pytest.mark.parametrize("seed", range(5))
def test_joined_parts_are_the_connected_components(seed):
    pairs = np.random.default_rng(seed).integers(0, 80, (60, 2))
    expected = connected_components(coo_array((np.ones(60), pairs.T), (80, 80)), directed=False)[1]
    found = joined(np.arange(80), pairs)
    assert np.array_equal(found[:, None] == found, expected[:, None] == expected)


def test_the_pixels_auroc_and_its_replicates_equal_scikit_learns():
    random = np.random.default_rng(0)
    truths = [random.choice(3, (30 + n, 40), p=[0.8, 0.1, 0.1]) for n in range(4)]
    scores = [random.gamma(2, size=truth.shape) + (truth == masks.DEFECT) for truth in truths]
    scores[0][0, 0] = 1e4
    jackknife = Jackknife(np.arange(4))
    sample = np.concatenate([each.ravel() for each in scores])
    found = masks.pixel_auroc(jackknife, zip(range(4), scores, truths, strict=True), sample)
    for left_out, value in enumerate(found, -1):
        kept = np.flatnonzero(jackknife.blocks != left_out)
        y, x = (np.concatenate([each[n].ravel() for n in kept]) for each in (truths, scores))
        assert value == pytest.approx(roc_auc_score(y[y < 2], x[y < 2]), abs=1e-4)


@pytest.mark.parametrize(
    ("values", "is_jpeg", "marked"),
    [
        ([0, 1, 2, 3, 4, 5, 6], False, 6),
        ([0, 255], False, 1),
        ([0, 60, 255], False, 2),
        ([0, 3, 40, 90, 140, 220, 255], False, 3),
        ([0, 2, 5], True, 0),
    ],
)
def test_what_a_mask_marks(values, is_jpeg, marked):
    assert masks._marked(Mask(np.array([values], np.uint8), is_jpeg=is_jpeg)).sum() == marked


def test_a_masks_darker_kinds_of_defect_are_no_soft_edge():
    values = np.array([[0, 40, 80, 120, 160, 200]], np.uint8).repeat(5, 0).repeat(5, 1)
    np.testing.assert_array_equal(masks._marked(Mask(values)), values > 0)


@pytest.mark.parametrize(
    ("colours", "marked"), [([0, 255], [0, 1]), ([255, 0], [1, 0]), ([9, 200], [0, 1])]
)
def test_black_is_a_masks_background_wherever_its_palette_has_it(colours, marked):
    palette = np.zeros((256, 3), np.uint8)
    palette[:2] = np.array(colours)[:, None]
    assert masks._marked(Mask(np.array([[0, 1]], np.uint8), palette)).tolist() == [marked]


def named(*classes):
    return ArraySource("x", np.zeros((len(classes), 1, 1, 1)), range(len(classes)), list(classes))


@pytest.mark.parametrize(
    ("train", "val", "stated", "good"),
    [
        (["good"], ["good", "crack"], [], {"good"}),
        (["OK", "not ok"], ["OK", "not ok"], [], {"OK"}),
        (["Normal"], ["defect-free", "abnormal"], [], {"Normal", "defect-free"}),
        (["plain"], ["plain", "torn"], [], {"plain"}),
        (["a", "b", "c"], ["a", "b", "c"], ["a", "b"], {"a", "b"}),
        (["crack"], ["good", "crack"], [], None),
        (["0", "1"], ["0", "1"], [], None),
        (["good", "normal"], ["good", "normal", "crack"], [], None),
        (["defective"], ["defective", "plain"], [], None),
        (["good"], ["good", "crack"], ["god"], None),
    ],
)
def test_the_good_class_is_found_or_asked_for(train, val, stated, good):
    sides = {"--train": named(*train), "--val": named(*val)}
    if good:
        assert good_classes(sides, stated) == good
    else:
        with pytest.raises(ConfigError, match="--good-label"):
            good_classes(sides, stated)
