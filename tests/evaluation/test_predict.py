"""What `solo predict` writes, and what it leaves alone."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import solo
from solo.backbones.store import read_model
from solo.cli import main
from solo.data.inputs import all_images
from solo.data.sources.options import ReadOptions
from solo.inference import tiling
from solo.inference.predictor import Head, Outputs, Predictor, save_predictor
from tests.support import saved_backbone


@pytest.fixture
def predictor(images):
    """Makes one with a random head, whose outputs vary from image to image."""
    model = saved_backbone("backbone", "small_cnn")
    feats = torch.tensor(
        np.load(solo.embed(model, images / "val", "e.npz", workers=0))["embeddings"]
    )

    def make(task="classes", names=("ant", "bee")):
        weight = torch.randn(len(names), feats.shape[1], generator=torch.Generator().manual_seed(0))
        weight /= (feats @ weight.T).std(0)[:, None]
        head = Head(weight, -weight @ feats.mean(0))
        save_predictor(Path("best"), read_model(model), Predictor(head, Outputs(task, list(names))))
        return "best", head(feats).numpy()

    return make


def read(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("names", [["ant", "bee"], ["+ve", "-1", "none", "red apple"]])
def test_each_class_has_its_probability_and_the_table_reads_back(predictor, images, names):
    model, logits = predictor("classes", names)
    rows = read(solo.predict(model, images / "val", "p.csv", workers=0))
    columns = [f"p_{name}" for name in names]
    assert list(rows[0])[: 3 + len(names)] == ["path", "label", "confidence", *columns]
    chances = [[float(row[column]) for column in columns] for row in rows]
    np.testing.assert_allclose(chances, torch.tensor(logits).softmax(1), atol=1e-4)
    back = all_images("p.csv", ReadOptions())
    assert [back.classes[label] for label in back.labels] == [names[n] for n in logits.argmax(1)]


@pytest.mark.parametrize("task", ["regression", "multilabel"])
@pytest.mark.parametrize("names", [["age"], ["age", "label", "size"]])
def test_other_targets_read_back(predictor, images, task, names):
    model, logits = predictor(task, names)
    rows = read(solo.predict(model, images / "val", "p.csv", workers=0))
    assert list(rows[0])[:4] == ["path", "label", "confidence", "age"]
    targets = all_images("p.csv", ReadOptions()).targets
    if task == "regression":
        np.testing.assert_allclose(targets.values, logits, atol=1e-4)
        assert [row["label"] for row in rows] == [row["age"] for row in rows]
    else:
        np.testing.assert_array_equal(targets.with_names(names).values, logits > 0)


def test_corrected_predictions_are_not_replaced(predictor, images, capsys):
    words = ["predict", predictor()[0], str(images / "val"), "--out=p.csv", "--workers=0"]
    assert main(words) == 0 and main(words) == 0
    corrected = Path("p.csv").read_bytes().replace(b",ant,", b",bee,", 1)
    Path("p.csv").write_bytes(corrected)
    assert main(words) == 2
    assert "has changed" in capsys.readouterr().err and Path("p.csv").read_bytes() == corrected


def test_predictions_do_not_replace_an_input_that_a_pattern_names(predictor, images, capsys):
    model, _ = predictor()
    before = solo.predict(model, images / "val", "labels.csv", workers=0).read_bytes()
    assert main(["predict", model, "label*.csv", "--out=labels.csv", "--workers=0"]) == 2
    assert "reads" in capsys.readouterr().err and Path("labels.csv").read_bytes() == before


@pytest.mark.parametrize("shape", [(61, 83), (3, 4)])
def test_a_mask_is_made_a_strip_at_a_time(shape, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    head = Head(
        torch.randn(15, 8, generator=generator, dtype=torch.float64), torch.zeros(15).double()
    )
    patches = torch.randn(5, 7, 8, generator=generator)
    whole = F.interpolate(head(patches).permute(2, 0, 1)[None], shape, mode="bilinear")[0]
    monkeypatch.setattr(tiling, "_LOGITS_AT_A_TIME", 5000)
    mask = tiling.mask_of(head(patches).permute(2, 0, 1), shape)
    assert mask.tolist() == whole.argmax(0).tolist()
