"""`solo benchmark`: several models on several data sets, and all of a run's checkpoints."""

import csv
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import solo
from solo import rng, storage
from solo.backbones.configured import backbone_for
from solo.cli import main
from solo.evaluation import comparison, run_steps
from solo.evaluation.score_table import Benchmark
from tests.shapes import write_shapes
from tests.support import ALL_METHODS, build, make_folders, saved_backbone, tiny

VIT = {"patch_size": 4, "embed_dim": 12, "depth": 2}
KEPT = {"checkpoint": {"keep_prev": True, "every_n_steps": 2}, "max_steps": 5}
QUICK = {"workers": 0, "shots": 1, "draws": 2}


@pytest.fixture
def scored(monkeypatch):
    """The names of the rows that are computed. A number in `stop_at` interrupts that one."""

    class Calls(list):
        stop_at = None

    calls, alone = Calls(), comparison.scored_alone

    def counted(task, name, *others):
        if len(calls) == calls.stop_at:
            raise solo.Interrupted(15)
        calls.append(name)
        return alone(task, name, *others)

    monkeypatch.setattr(comparison, "scored_alone", counted)
    return calls


@pytest.fixture
def small():
    make_folders(Path("one"), train=24, val=30)
    make_folders(Path("two"), train=24, val=20, classes=tuple("abcd"), size=(30, 18))
    saved_backbone("cnn", "small_cnn")
    saved_backbone("vit", "vit_tiny", **VIT)


def test_each_cell_is_the_score_of_evaluate(small, capsys):
    words = ["cnn", "ViT_<&>=vit", "--data", "one", "2 & 50%=two"]
    options = ["--shots", "1", "--draws", "2", "--layer", "0", "--workers", "0"]
    assert main(["benchmark", *words, *options, "--out", "table"]) == 0
    printed = capsys.readouterr()
    assert "Guessing gives 25.0" in printed.out
    assert printed.err.count("54 images") == 1 and "--data one: 54 images" in printed.err
    assert "--train" not in printed.err and "--val" not in printed.err
    rows = list(csv.DictReader(Path("table/table.csv").read_text().splitlines()))
    assert [row["model"] for row in rows] == ["cnn", "ViT_<&>", "untrained", "pixels"]
    for name, folder in (("one", "one"), ("2 & 50%", "two")):
        expected = solo.evaluate(["cnn", "vit"], folder, folder, layer=0, **QUICK)
        for row, model in zip(rows, expected.models, strict=True):
            score = expected.score(model, 1)
            found = [float(row[name + end]) for end in ("", "_low", "_high")]
            assert found == pytest.approx([score.value, score.low, score.high])
    assert r"2 \& 50\%" in Path("table/table.tex").read_text()
    assert "| --- |" in Path("table/table.md").read_text()
    assert "2: ViT_<&>" in list(ElementTree.parse("table/figure-2-50.svg").getroot().itertext())


@pytest.mark.slow
def test_finished_scores_are_kept_until_what_decides_them_changes(small, scored):
    def run(**options):
        scored.clear()
        return solo.benchmark(["cnn", "vit"], ["one", "two"], "table", **QUICK, **options)

    scored.stop_at = 5
    with pytest.raises(solo.Interrupted):
        run()
    scored.stop_at = None
    first = run()
    assert scored == ["vit", "untrained", "untrained"]
    assert run() == first and scored == []
    run(layer=0)
    assert sorted(set(scored)) == ["cnn", "untrained", "vit"]
    shutil.move("two/val/a/000.png", "two/val/b/000.png")
    run()
    assert len(scored) == 4
    saved_backbone("vit", "vit_tiny", **VIT, num_heads=6)  # the same tensors
    run()
    assert scored == ["vit", "vit"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": ["one", "absent"]}, "In the data set absent"),
        ({"data": ["one", "two/val"]}, "In the data set val: .* also in the training set"),
        ({"data": ["one", "one=two"]}, "both called one"),
        ({"val": ["three=two/val"]}, "--val names three"),
        ({"models": ["cnn", "absent"]}, "absent is not a run folder"),
        ({"layer": 2}, "--layer is 2, .* from 0 to 1"),
        ({"shots": 7}, "In the data set two: --shots 7"),
        ({"shots": "1,5"}, "one number"),
        ({"checkpoints": True}, "folders of runs"),
        ({"out": "one"}, "which this command reads"),
    ],
)
def test_mistakes_show_before_any_score(small, scored, changes, message):
    given = {"models": ["cnn", "vit"], "data": ["one", "two"], "out": "table"}
    with pytest.raises(solo.SoloError, match=message) as error:
        solo.benchmark(**given | QUICK | changes)
    assert error.value.exit_status == 2 and scored == [] and not Path("table").exists()


def test_no_model_runs_if_the_last_data_set_cannot_be_decoded(small, scored):
    for number, path in enumerate(sorted(Path("two/val").glob("*/*"))[::3]):
        path.write_bytes(b"damaged %d" % number)
    with pytest.raises(solo.DataError, match=r"In the data set two: .* cannot be read"):
        solo.benchmark("cnn", ["one", "two"], "table", **QUICK)
    assert scored == ["pixels", "pixels"]


def test_the_guard_keeps_shared_images_out(small, caplog):
    shutil.copy("one/val/ant/000.png", "one/train/ant/copy.png")
    result = solo.benchmark("cnn", "one/train", "table", val="one/val", **QUICK)
    assert result.data["one"].train_images == 24
    assert "one: 1 of the 30 validation images" in Path("table/table.md").read_text()
    [warning] = [text for text in result.warnings if "1 of the 30" in text]
    assert "also in the training set" in warning and "--train" not in caplog.text


def test_boxes_are_refused_as_boxes(small):
    write_shapes("cells", "detection")
    with pytest.raises(solo.ConfigError, match="No linear probe finds boxes"):
        solo.benchmark("cnn", "cells", "table")


@pytest.mark.slow
def test_checkpoints(images, small):
    solo.pretrain(tiny(images, "byol", "vit", run_dir="run", **KEPT))
    result = solo.benchmark("run", "two", "curve", checkpoints=True, **QUICK)
    assert [row.step for row in result.rows] == [0, 2, 4, 5, None, None]
    start = build("byol", "vit").backbone.state_dict()
    rebuilt = run_steps.starting_network(Path("run"), solo.load_backbone("run").spec)
    torch.testing.assert_close(rebuilt.state_dict(), start, atol=0, rtol=0)
    expected = solo.evaluate(["run/step-2.ckpt", "run"], "two", "two", **QUICK)
    assert result.score("run", "two", 2) == expected.score("run/step-2.ckpt", 1)
    assert result.score("run", "two", 5) == expected.score("run", 1)
    lines = ElementTree.parse("curve/figure-two.svg").findall("{*}polyline")
    assert sorted(len(line.get("points").split()) for line in lines) == [2, 2, 4]

    text = Path("run/config.yaml").read_text().replace("fork_from: null\n", "")
    Path("run/config.yaml").write_text(f"{text}fork_from: parent/step-1.ckpt\n")
    fork = solo.benchmark("run", "two", "curve", checkpoints=True, **QUICK)
    assert fork.rows == result.rows[1:] and "is a fork" in fork.warnings[0]
    for path in Path("run").glob("step-*.ckpt"):
        path.unlink()
    with pytest.raises(solo.ConfigError, match=r"checkpoint\.keep_prev=true"):
        solo.benchmark("run", "two", "curve", checkpoints=True)


@pytest.mark.matrix
def test_checkpoints_of_released_weights_in_a_bucket(images, small, bucket, scored):
    backbone = {"name": "auto", "weights": "cnn", "weight_mix": 1}
    solo.pretrain(tiny(images, run_dir=f"{bucket}/run", backbone=backbone, **KEPT))
    given = {"run": f"{bucket}/run"}, "two", f"{bucket}/curve"
    result = solo.benchmark(*given, checkpoints=True, devices=2, device="cpu", batch_size=8)
    assert [row.step for row in result.rows] == [0, 2, 4, 5, None, None]
    assert result.score("run", "two", 0) == solo.evaluate("cnn", "two", "two", "all").score("cnn")
    saved_backbone("cnn", "small_cnn", size=20)
    scored.clear()
    solo.benchmark(*given, checkpoints=True)
    stored = json.loads(storage.read_text(storage.as_path(f"{bucket}/curve/results.json")))
    assert "no longer holds" in stored["warnings"][0] and scored == []


@pytest.mark.matrix
def test_the_methods_whose_start_the_seed_does_not_give():
    differing = []
    for method in ALL_METHODS:
        model = build(method, "vit")
        with rng.seeded(model.cfg.seed, "weights"):
            plain = backbone_for(model.cfg, model.spec).state_dict()
        if not all(map(torch.equal, plain.values(), model.backbone.state_dict().values())):
            differing.append(method)
    assert sorted(differing) == sorted(run_steps.INITIALISING_METHODS)


def test_a_tables_notes_leave_out_the_users_folders():
    warnings = ["such as /home/alice/val/cat/1.png. So", "in s3://alice/val/cat/2.png, 1/2 of"]
    notes = Benchmark([], {}, "all", warnings, Path()).table().notes
    assert notes[1:] == ["Note: such as .../cat/1.png. So", "Note: in .../cat/2.png, 1/2 of"]
