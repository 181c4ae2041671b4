"""`solo evaluate` and `solo predict`, on every task."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics as theirs
from sklearn.metrics.pairwise import cosine_similarity
from torch import nn

import solo
from solo.backbones.spec import BackboneSpec, Stored
from solo.backbones.store import save_backbone
from solo.cli import main
from solo.evaluation import metrics
from solo.evaluation.draws import draw_labels
from solo.inference.features import Extractor
from tests.support import make_folders, saved_backbone

QUICK = {"workers": 0, "draws": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return saved_backbone(folder, "vit_tiny", 16, patch_size=4, embed_dim=24, depth=1)


@pytest.fixture
def small():
    return make_folders(Path(), train=24, val=18)


def read(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def tables(header, cells):
    """train.csv and val.csv for the images of `small`. `cells` gets each path and mean colour."""
    for split in ("train", "val"):
        rows = [
            [path, *cells(path, np.asarray(Image.open(path)).mean((0, 1)))]
            for path in sorted(Path(split).glob("*/*"))
        ]
        with open(f"{split}.csv", "w", newline="") as file:
            csv.writer(file).writerows([["path", *header], *rows])
    return "train.csv", "val.csv"


def scenes(values=(3, 7, 200), ignored=255):
    """Three bands of colour with a class each. The images have two sizes."""
    random = np.random.default_rng(0)
    for split, number in [*(("train", n) for n in range(6)), *(("val", n) for n in range(4))]:
        height, width = (32, 48) if number % 2 else (40, 60)
        classes = np.tile(random.permutation(3).repeat(width // 3), (height, 1))
        pixels = 200 * np.eye(3)[classes] + random.integers(0, 50, (height, width, 3))
        mask = np.array(values)[classes]
        mask[:3] = ignored
        for name, array in (("images", pixels), ("masks", mask)):
            Path(split, name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(array.astype(np.uint8)).save(f"{split}/{name}/{number}.png")


def refusal(capsys, *words):
    assert main([*map(str, words), "--workers=0"]) == 2
    return capsys.readouterr().err


def test_classes_from_the_command_line_to_predictions(model, small, capsys):
    words = [model, "--train=train", "--val=val", "--shots=1,all", "--draws=3", "--out=out"]
    assert main(["evaluate", *words, "--json", "--workers=0"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["task"], found["metric"]) == ("classes", "accuracy")
    results = {(result["model"], result["shots"]): result for result in found["results"]}
    assert list(results) == [(m, s) for m in (model, "untrained", "pixels") for s in (1, "all")]
    assert all(0 <= r["low"] <= r["score"] <= r["high"] <= 100 for r in results.values())
    assert results[model, "all"]["score"] > 60
    assert "Confusion matrix" in Path("out/report.html").read_text()

    assert main(["predict", "out/best", "val", "--out=p.csv", "--workers=0"]) == 0
    rows = read("p.csv")
    assert list(rows[0]) == ["path", "label", "confidence", "p_ant", "p_bee", "p_cat"]
    assert all(1 / 3 <= float(row["confidence"]) <= 1 for row in rows)
    hits = [Path(row["path"]).parent.name == row["label"] for row in rows]
    assert results[model, "all"]["score"] == pytest.approx(100 * np.mean(hits))


def test_a_copy_of_a_model_gets_the_same_labels_and_no_verdict(model, small, monkeypatch):
    shutil.copytree(model, "copy")
    encoded = []
    table = Extractor.table
    monkeypatch.setattr(Extractor, "table", lambda *a: encoded.append(a[2]) or table(*a))
    evaluation = solo.evaluate([model, "copy"], "train", "val", shots=[1, 2], **QUICK)
    pairs = [each for each in evaluation.differences if each.versus == "copy"]
    assert [(each.interval.value, each.outcome) for each in pairs] == [(0, "too close to call")] * 2
    assert "is not clearly better than copy" in evaluation.headline
    assert "% for guessing" in evaluation.headline and ") labels" not in str(evaluation)
    assert encoded == ["--train", "--val"] * 4  # once for each model and baseline


def test_the_validation_labels_do_not_shape_the_head(model, small):
    solo.evaluate(model, "train", "val", shots="all", out="first", **QUICK)
    for old, new in (("ant", "x"), ("bee", "ant"), ("x", "bee")):
        Path("val", old).rename(Path("val", new))
    solo.evaluate(model, "train", "val", shots="all", out="second", **QUICK)
    first, second = (Path(out, "best/head.safetensors").read_bytes() for out in ("first", "second"))
    assert first == second


def test_arguments_of_the_architecture_do_not_reach_the_baselines(model, small):
    assert solo.evaluate(model, "train", "val", shots="all", drop_rate=0.1, **QUICK).best == model


def test_the_untrained_baseline_of_a_users_network_that_returns_a_map(small):
    net = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.ReLU())
    spec = BackboneSpec("own/Sequential", {}, "standard", 16, 1.0, [0.4] * 3, [0.3] * 3)
    save_backbone(Path("own"), Stored(spec, net.state_dict()))
    evaluation = solo.evaluate("own", "train", "val", shots="all", backbone=net, **QUICK)
    assert "untrained" in evaluation.models


def test_uneven_classes_get_balanced_accuracy(model, small):
    for path in sorted(Path("val/ant").iterdir())[2:]:
        path.unlink()
    evaluation = solo.evaluate(model, "train", "val", shots="all", **QUICK)
    assert evaluation.metric == metrics.BALANCED_ACCURACY


def test_groups_widen_the_interval(model, small):
    lists = tables(["label", "patient"], lambda path, _: [path.parent.name, path.parent])
    options = QUICK | {"shots": "all", "label_column": "label"}
    alone = solo.evaluate(model, *lists, group_column="none", **options).score(model)
    grouped = solo.evaluate(model, *lists, group_column="patient", **options).score(model)
    assert grouped.high - grouped.low > 1.5 * (alone.high - alone.low)
    assert solo.evaluate(model, *lists, **options).score(model) == grouped


def test_draws_hold_the_asked_number_of_each_class():
    labels = np.arange(40) % 4
    members = [np.flatnonzero(labels == label) for label in range(4)]
    drawn = draw_labels(members, np.arange(40), shots=3, count=5)
    assert all(np.bincount(labels[rows]).tolist() == [3] * 4 for rows in drawn.rows)
    assert len({tuple(rows) for rows in drawn.rows}) == 5
    assert drawn.share == pytest.approx(0.3)


def test_several_labels(model, small):
    lists = tables(["red", "green"], lambda _, colour: (colour[:2] > 100).astype(int))
    options = QUICK | {"label_column": ["red", "green"]}
    evaluation = solo.evaluate(model, *lists, shots="2,all", out="out", **options)
    assert evaluation.task == "multilabel"
    rows = read(solo.predict("out/best", "val", "p.csv", workers=0))
    truth = [[int(row["red"]), int(row["green"])] for row in read("val.csv")]
    chances = [[float(row["red"]), float(row["green"])] for row in rows]
    expected = theirs.average_precision_score(truth, chances)
    assert evaluation.score(model).value == pytest.approx(expected, abs=1e-3)
    assert all(("red" in row["label"]) == (float(row["red"]) > 0.5) for row in rows)


def test_numbers(model, small):
    lists = tables(["redness"], lambda _, colour: [1000.5 + colour[0] - colour[1]])
    options = QUICK | {"label_column": "redness"}
    evaluation = solo.evaluate(model, *lists, shots="2,all", out="out", **options)
    assert evaluation.task == "regression"
    rows = read(solo.predict("out/best", "val", "p.csv", workers=0))
    truth = [float(row["redness"]) for row in read("val.csv")]
    expected = theirs.r2_score(truth, [float(row["label"]) for row in rows])
    assert expected > 0.5
    assert evaluation.score(model).value == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("gallery", ["train", "val"])
def test_retrieval(model, small, gallery):
    """In its own set, a query does not find itself."""
    evaluation = solo.evaluate(model, gallery, "val", task="retrieval", out="out", **QUICK)
    queries = np.load(solo.embed(model, "val", "q.npz", workers=0))
    stored = np.load(solo.embed(model, gallery, "g.npz", workers=0))
    cosines = cosine_similarity(queries["embeddings"], stored["embeddings"])
    precisions = []
    ranks = []
    for row, label, path in zip(cosines, queries["labels"], queries["paths"], strict=True):
        others = stored["paths"] != path
        right = stored["labels"][others] == label
        precisions.append(theirs.average_precision_score(right, row[others]))
        ranks.append(right[np.argsort(-row[others])].argmax())
    assert evaluation.score(model, metric=metrics.MAP).value == pytest.approx(np.mean(precisions))
    for k, metric in metrics.RECALL_AT.items():
        recall = evaluation.score(model, metric=metric).value
        assert recall == pytest.approx(np.mean(np.array(ranks) < k))


def test_segmentation_is_scored_and_predicted_at_the_masks_own_size(model):
    scenes()
    options = QUICK | {"ignore_label": 255, "shots": "1,all"}
    evaluation = solo.evaluate(model, "train", "val", out="out", **options)
    assert (evaluation.task, evaluation.metric.name) == ("segmentation", "mIoU")
    assert "Predicted masks" in Path("out/report.html").read_text()
    solo.predict("out/best", "val/images", "masks", workers=0)
    truth, predicted = (
        np.concatenate([np.ravel(Image.open(f"{folder}/{number}.png")) for number in range(4)])
        for folder in ("val/masks", "masks")
    )
    assert set(predicted) == {3, 7, 200}
    expected = theirs.jaccard_score(truth[truth != 255], predicted[truth != 255], average="macro")
    assert expected > 0.8
    assert evaluation.score(model).value == pytest.approx(100 * expected, abs=0.1)


def test_colour_masks_are_predicted_in_their_colours(model):
    colours = [(255, 0, 0), (0, 9, 0), (1, 2, 3)]
    scenes(colours, ignored=0)
    solo.evaluate(model, "train", "val", shots="all", ignore_label=0, out="out", **QUICK)
    solo.predict("out", "val/images", "masks", workers=0)
    assert {colour for _, colour in Image.open("masks/0.png").getcolors()} == set(colours)


def test_an_unreadable_image_is_left_out(model, small, caplog):
    Path("val/ant/000.png").write_bytes(b"damaged")
    assert solo.evaluate(model, "train", "val", shots="all", **QUICK).val_images == 17
    assert caplog.text.count("000.png") == 1


def test_too_few_labels_name_the_class(model, small, capsys):
    for path in sorted(Path("train/bee").iterdir())[3:]:
        path.unlink()
    message = refusal(capsys, "evaluate", model, "--train=train", "--val=val", "--shots=5")
    assert "fewer than 5 images of bee" in message and "at most 3" in message
    evaluation = solo.evaluate(model, "train", "val", **QUICK)
    assert evaluation.shots == [1, 5, "all"]
    assert "fewer than 5 images of bee" in evaluation.warnings[0]


def test_a_class_that_one_side_lacks_is_named(model, small, capsys):
    shutil.rmtree("val/bee")
    evaluation = solo.evaluate(model, "train", "val", shots="all", **QUICK)
    assert evaluation.warnings == ["--val has no image of bee, so no score covers it."]
    message = refusal(capsys, "evaluate", model, "--train=val", "--val=train")
    assert "--train has no usable image: bee" in message


def test_a_mask_of_another_size_is_named(model, capsys):
    scenes()
    Image.new("L", (10, 20), 3).save("val/masks/1.png")
    message = refusal(capsys, "evaluate", model, "--train=train", "--val=val")
    assert "masks/1.png is 10 × 20 px" in message and "48 × 32 px" in message


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--shots=0", "--shots takes"),
        ("--shots=few", "--shots takes"),
        ("--draws=1", "--draws must"),
        ("--task=segmentation", "needs masks"),
        ("--train=train/ant", "no labels"),
        ("--ignore-label=0", "--ignore-label needs"),
        ("--out=train", "--out"),
    ],
)
def test_mistakes_in_the_flags(model, small, capsys, flag, expected):
    assert expected in refusal(capsys, "evaluate", model, "--train=train", "--val=val", flag)


def test_predict_needs_a_head_and_replaces_only_its_own_output(model, small, capsys):
    assert "has no head" in refusal(capsys, "predict", model, "val", "--out=p.csv")
    solo.evaluate(model, "train", "val", shots="all", out="out", **QUICK)
    assert "must end in .csv" in refusal(capsys, "predict", "out/best", "val", "--out=p")
    Path("mine.csv").write_text("path,label\n")
    assert "mine.csv" in refusal(capsys, "predict", "out/best", "val", "--out=mine.csv")
    assert Path("mine.csv").read_text() == "path,label\n"


@pytest.mark.slow
def test_a_linear_run_predicts_as_it_validated(model, small):
    data = {"train_path": "train", "val_path": "val", "num_workers": 0}
    config = {"pretrained_feature_extractor": model, "data": data, "max_steps": 4}
    run = solo.linear(config, ["optimizer.global_batch_size=8", "report.enabled=false"])
    rows = read(solo.predict(run, "val", "p.csv", workers=0))
    hits = [Path(row["path"]).parent.name == row["label"] for row in rows]
    validated = [row["val_acc1"] for row in read(Path(run, "metrics.csv")) if row["val_acc1"]]
    assert 100 * np.mean(hits) == pytest.approx(float(validated[-1]), abs=1e-3)
