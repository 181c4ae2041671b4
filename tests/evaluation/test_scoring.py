"""A predictor's scores, beside those of pycocotools, torchmetrics and scikit-learn."""

import contextlib
import csv
import io
import json

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn import metrics as reference
from torchmetrics.functional.classification import multiclass_jaccard_index

from solo.data.class_masks import with_classes
from solo.data.sources.base import ArraySource
from solo.data.sources.targets import Boxes, Masks, MultiLabels, Numbers
from solo.eval.intervals import Jackknife
from solo.evaluation.metrics import BOX_MAP, BOX_MAP50
from solo.evaluation.scoring import Scorer, average_precision, write_findings
from solo.inference.dense import Detections

NAMES = ["cat", "dog", "=fox", "owl"]
SIDE = 400


def images(count, targets=None, labels=None, side=2):
    labels = np.zeros(count) if labels is None else labels
    source = ArraySource("val", np.zeros((count, side, side, 3), np.uint8), labels, NAMES)
    source.targets = targets
    return source


def scored(task, source, answers, names=NAMES):
    """(the row, the findings). The outcomes come in another order than the images."""
    scorer = Scorer(task, source, names)
    outcomes = {i: scorer.outcome(i, answers[i]) for i in reversed(range(len(answers)))}
    findings = scorer.findings(outcomes)
    assert json.loads(json.dumps(findings, allow_nan=False)) == findings
    torch.save(findings, stored := io.BytesIO())
    assert torch.load(io.BytesIO(stored.getvalue()), weights_only=True) == findings
    return scorer.metrics(outcomes), findings


def column(findings, name):
    return np.array([row[name] for row in findings["per_class"].values()], float)


def test_classes_are_scored_as_by_scikit_learn(tmp_path):
    random = np.random.default_rng(0)
    labels = random.choice(3, 90, p=[0.7, 0.2, 0.1])
    logits = random.normal(size=(90, 4)) + 1.5 * np.eye(4)[labels]
    row, findings = scored("classes", images(90, labels=labels), logits)
    said = logits.argmax(1)
    precision, recall, _, counts = reference.precision_recall_fscore_support(
        labels, said, zero_division=np.nan
    )
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(labels))
    assert row == pytest.approx(
        {
            "val_balanced_acc": 100 * recall[:3].mean(),
            "val_acc1": 100 * reference.accuracy_score(labels, said),
            "val_loss": loss.item(),
        }
    )
    for name, values in (("precision", 100 * precision), ("recall", 100 * recall)):
        np.testing.assert_allclose(column(findings, name), values)
    assert findings["confusion"]["counts"] == reference.confusion_matrix(labels, said).tolist()
    low, high = findings["val_balanced_acc_interval"]
    assert low < row[findings["headline"]] < high
    assert findings["guessing"]["val_balanced_acc"] == pytest.approx(100 / 3)
    lines = write_findings(tmp_path, row | findings)
    assert f"balanced accuracy is {row['val_balanced_acc']:.1f}%" in lines[0]
    with (tmp_path / "per_class.csv").open() as file:
        table = [(line["class"], int(line["images"])) for line in csv.DictReader(file)]
    assert table == list(zip(["cat", "dog", "'=fox", "owl"], counts, strict=True))


def test_a_mistake_keeps_its_position_when_images_are_unreadable():
    scorer = Scorer("classes", images(6, labels=[0, 1, 0, 1, 0, 1]), NAMES)
    outcomes = {index: scorer.outcome(index, np.array([3.0, 0, 0, 0])) for index in (2, 4, 5)}
    [mistake] = scorer.findings(outcomes)["worst"]
    assert list(mistake.values())[:4] == [5, "dog", "cat (87%)", "val/5"]


def test_the_confusion_of_many_classes_stays_small():
    names = [f"class {number}" for number in range(300)]
    said = np.where(np.arange(300) >= 290, 0, np.arange(300))
    _, findings = scored("classes", images(300, labels=range(300)), np.eye(300)[said], names)
    confusion = findings["confusion"]
    assert confusion["classes"] == names[:10] + names[290:]
    assert [row[0] for row in confusion["counts"]] == [1] + [0] * 9 + [1] * 10


def test_several_labels_are_scored_as_by_scikit_learn():
    random = np.random.default_rng(1)
    truth = random.choice([1, 0, -1], (80, 4), p=[0.3, 0.6, 0.1]).astype(np.int8)
    truth[:, 3] = 0
    logits = (random.normal(size=truth.shape) + truth).round(1)  # with ties
    row, findings = scored("multilabel", images(80, MultiLabels(NAMES, truth)), logits)
    known = [(t[t >= 0], s[t >= 0]) for t, s in zip(truth.T[:3], logits.T, strict=False)]
    precisions = [100 * reference.average_precision_score(*pair) for pair in known]
    areas = [100 * reference.roc_auc_score(*pair) for pair in known]
    assert row == pytest.approx({"val_map": np.mean(precisions), "val_auroc": np.mean(areas)})
    np.testing.assert_allclose(column(findings, "ap"), [*precisions, np.nan])
    exact = [100 * reference.precision_score(t, s > 0) for t, s in known]
    np.testing.assert_allclose(column(findings, "precision")[:3], exact)


def test_numbers_are_scored_as_by_scikit_learn():
    random = np.random.default_rng(2)
    truth = (random.normal(size=(40, 4)) * [1, 10, 100, 1]).astype(np.float32)
    said = truth + random.normal(size=truth.shape)
    source = images(40, Numbers(NAMES, truth))
    row, _ = scored("regression", source, said)
    error = reference.mean_absolute_error(truth, said)
    assert row == pytest.approx({"val_r2": reference.r2_score(truth, said), "val_mae": error})
    row, _ = scored("regression", source, said * np.nan)
    assert np.isnan(list(row.values())).all()


@pytest.mark.parametrize("classes", [4, 200])
def test_masks_are_scored_as_by_torchmetrics(classes):
    random = np.random.default_rng(3)
    truth = random.integers(classes, size=(9, 30, 30))
    said = np.where(random.random(truth.shape) < 0.7, truth, random.choice(classes, truth.shape))
    truth[0], truth[:, :4] = 255, 255
    files = ArraySource("masks", truth[..., None].astype(np.uint8), np.zeros(9), [])
    source = images(9, Masks.at(files, np.arange(9)), side=30)
    stated = ",".join(f"{n}={n}" for n in range(256))
    names = with_classes({"--val": source}, [255], stated).names
    row, findings = scored("segmentation", source, said.astype(np.uint8), names)
    pair = torch.tensor(said), torch.tensor(truth)
    miou, each = (
        100 * multiclass_jaccard_index(*pair, classes, mean, 255) for mean in ("macro", "none")
    )
    right = 100 * (said == truth)[truth != 255].mean()
    assert row == pytest.approx({"val_miou": miou.item(), "val_pixel_acc": right})
    np.testing.assert_allclose(column(findings, "iou"), each, rtol=1e-5)
    assert {mistake["index"] for mistake in findings["worst"]} == set(range(1, 9))


def scene(random, objects, boxes):
    """((corners, classes, crowds), Detections). No object is an owl, and no box a fox."""

    def anywhere(count):
        starts = random.integers(0, 60 if objects < 20 else 330, (count, 2))
        return np.hstack([starts, starts + random.integers(20, 60, (count, 2))]).astype(float)

    corners, classes = anywhere(objects), random.choice(3, objects, p=[0.8, 0.1, 0.1])
    found, said = anywhere(boxes), random.choice([0, 1, 3], boxes)
    for row in range(boxes if objects else 0):
        if random.random() < 0.8:
            near = random.integers(objects)
            found[row] = corners[near] + random.integers(-4, 5, 4)
            said[row] = classes[near] % 2 if random.random() < 0.9 else said[row]
    confidences = np.sort(random.integers(1, 12, boxes) / 12)[::-1].astype(np.float32)  # with ties
    answer = Detections(found, said, confidences, np.zeros((boxes, 4)), (SIDE, SIDE))
    return (corners, classes, random.random(objects) < 0.15), answer


def with_boxes(truths):
    counts = np.array([len(classes) for _, classes, _ in truths])
    spans = np.stack([counts.cumsum() - counts, counts], axis=1)
    columns = map(np.concatenate, zip(*truths, strict=True))
    return images(len(truths), Boxes(NAMES, spans, *columns, np.zeros(counts.sum(), bool)))


def by_pycocotools(truths, answers, most=100):
    def collection(each, key):
        coco = COCO()
        notes = [
            {"image_id": image, "category_id": int(label), "bbox": [x, y, r - x, b - y], key: value}
            for image, columns in enumerate(each)
            for (x, y, r, b), label, value in zip(*columns[:3], strict=True)
        ]
        for number, note in enumerate(notes, 1):
            note.update(id=number, area=note["bbox"][2] * note["bbox"][3])
        ids = {"images": len(each), "categories": len(NAMES)}
        coco.dataset = {name: [{"id": n} for n in range(count)] for name, count in ids.items()}
        coco.dataset["annotations"] = notes
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        evaluator = COCOeval(collection(truths, "iscrowd"), collection(answers, "score"), "bbox")
        evaluator.params.maxDets[-1] = most
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return evaluator


@pytest.mark.parametrize("seed", range(4))
def test_boxes_and_their_replicates_are_scored_as_by_pycocotools(seed, monkeypatch, capsys):
    monkeypatch.setattr(average_precision, "_CELLS_AT_A_TIME", 1 << 21 if seed % 2 else 40)
    random = np.random.default_rng(seed)
    counts = [(0, 0), (0, 3), (3, 0), *random.integers(0, 12, (12, 2))]
    truths, answers = zip(*(scene(random, *pair) for pair in counts), strict=True)
    row, findings = scored("detection", with_boxes(truths), answers)
    assert not capsys.readouterr().out
    exact = by_pycocotools(truths, answers)
    assert [row["val_map"], row["val_map50"]] == pytest.approx(100 * exact.stats[:2], abs=1e-9)
    each = 100 * exact.eval["precision"][..., 0, -1].mean((0, 1))
    np.testing.assert_allclose(column(findings, "ap"), np.where(each < 0, np.nan, each))
    assert findings["confusion"]["totals"] == np.sum(findings["confusion"]["counts"], 1).tolist()

    scorer = Scorer("detection", with_boxes(truths), NAMES)
    jackknife = Jackknife(np.arange(len(truths)) // 3)
    sheet = scorer.sheet({i: scorer.outcome(i, answer) for i, answer in enumerate(answers)})
    scores = sheet.scores(jackknife)
    for block in range(jackknife.count):
        kept = np.flatnonzero(jackknife.blocks != block)
        stats = by_pycocotools([truths[i] for i in kept], [answers[i] for i in kept]).stats
        ours = [scores[metric][1 + block] for metric in (BOX_MAP, BOX_MAP50)]
        assert ours == pytest.approx(stats[:2], abs=1e-12)


def test_recalls_round_as_in_pycocotools():
    """Its recall of 0.35, for one, is a little above 35 / 100."""
    recalls = np.linspace(0, 1, 101)
    for objects in range(1, 320):
        is_hit = np.arange(2 * objects) % 2 == 0
        precisions = np.arange(1, objects + 1) / np.arange(1, 2 * objects, 2)
        exact = precisions[np.searchsorted(np.arange(1, objects + 1) / objects, recalls)].mean()
        blocks, counts = np.zeros(len(is_hit), int), np.array([objects, 0])
        ours = average_precision.average_precision(is_hit, blocks, counts)[0]
        assert ours == pytest.approx(exact, abs=1e-12)


def test_more_than_100_boxes_of_an_image_count():
    truth, answer = scene(np.random.default_rng(5), 150, 220)
    row, _ = scored("detection", with_boxes([truth]), [answer])
    precision = by_pycocotools([truth], [answer], most=1000).eval["precision"][..., 0, -1]
    assert row["val_map"] == pytest.approx(100 * precision[precision >= 0].mean(), abs=1e-9)
    assert row["val_map"] > 100 * by_pycocotools([truth], [answer]).stats[0] + 0.5


def test_a_detector_that_finds_nothing_scores_zero():
    truths, answers = zip(*(scene(np.random.default_rng(n), 4, 0) for n in range(3)), strict=True)
    row, findings = scored("detection", with_boxes(truths), answers)
    assert list(row.values()) == [0, 0] == by_pycocotools(truths, answers).stats[:2].tolist()
    assert findings["threshold"] == 0.5


def test_the_threshold_has_the_best_f1():
    corners = np.array([[0, 0, 20, 20.0]]) + 30 * np.arange(7)[:, None]
    truth = corners[:4], np.array([0, 0, 0, 1]), np.zeros(4, bool)
    found = corners[[0, 3, 1, 4, 5, 6, 2]]  # right, a dog, right, three false ones, and right
    confidences = np.array([0.9, 0.8, 0.7, 0.5, 0.4, 0.3, 0.2])
    answer = Detections(found, np.zeros(7, int), confidences, np.zeros((7, 4)), (SIDE, SIDE))
    _, findings = scored("detection", with_boxes([truth]), [answer])
    assert findings["threshold"] == pytest.approx(0.6)
    cat = findings["per_class"]["cat"]
    assert (cat["boxes"], cat["precision"], cat["recall"]) == pytest.approx((3, 200 / 3, 200 / 3))
    assert findings["confusion"]["counts"][:2] == [[2, 0, 0, 0, 1], [1, 0, 0, 0, 0]]
    assert findings["worst"][0]["prediction"] == "2 missed, 1 false"
