"""A run's scores stand beside their baseline, and nothing is chosen on the scored images."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import solo
from solo.cli import main
from solo.data.sources.base import ArraySource
from solo.eval.intervals import paired_change
from solo.eval.scorecard import outcomes, scorecard
from solo.reports.verdict import Measure, of_classifier
from tests.data.test_tables import suggested
from tests.methods.test_linear import model as linear_model
from tests.support import assert_same_run, checkpoint, make_folders, on_ranks, saved_backbone, tiny
from tests.train.test_resume import stopped_after

REPORTED = {"report": {"enabled": True}, "precision": "32-true", "max_steps": 1}


def summary_of(run):
    return json.loads(Path(run, "summary.json").read_text())


def linear(*overrides):
    model = "model" if Path("model").exists() else saved_backbone("model", "small_cnn")
    data = {"train_path": "train", "val_path": "val", "num_workers": 0}
    config = {"pretrained_feature_extractor": model, "data": data, "precompute": True}
    config |= {"optimizer": {"global_batch_size": 20}, "max_steps": 10, "accelerator": "cpu"}
    config |= {"report": {"enabled": False}, "enable_progress_bar": False}
    config["optimizer"]["lr"] = [1e-4, 1e-2, 1]
    return solo.linear(config, ["check_val_every_n_epoch=100", *overrides])


def noise(**counts):
    """Two classes that cannot be told apart. `counts` has their sizes for each split."""
    random = np.random.default_rng(0)
    for split, sizes in counts.items():
        for name, size in zip(("good", "rare"), sizes, strict=True):
            Path(split, name).mkdir(parents=True)
            for number in range(size):
                pixels = random.integers(0, 256, (4, 4, 3), np.uint8)
                Image.fromarray(pixels).resize((16, 16)).save(f"{split}/{name}/{number}.png")


@pytest.mark.slow
def test_the_validation_labels_do_not_choose_the_learning_rate():
    """With its classes swapped, what was the best rate on the validation images is the worst."""
    noise(train=(20, 20), val=(15, 15))
    chosen = {}
    for _ in range(2):
        for share in (0.2, 0):
            summary = summary_of(
                linear(f"probe.holdout_fraction={share}", "auto_resume.enabled=false")
            )
            chosen.setdefault(share, set()).add(summary["best_lr"])
            assert any("optimistic" in text for text in summary["warnings"]) == (not share)
        for old, new in (("good", "x"), ("rare", "good"), ("x", "rare")):
            Path("val", old).rename(Path("val", new))
    assert (len(chosen[0.2]), len(chosen[0])) == (1, 2)


@pytest.mark.parametrize("mixup", [0, 1])
def test_a_twin_does_not_learn_from_the_held_out_labels(mixup):
    images = torch.randn(6, 3, 16, 16)
    gradients = []
    for labels in ([0, 1, 2, 3, 0, 1], [0, 1, 2, 3, 0, 2]):
        grid = linear_model(optimizer={"lr": [1, 2]}, mixup=mixup, probe={"balance_classes": False})
        grid.set_training_labels(np.array(labels), np.array([5]))
        grid.training_step((images, torch.tensor(labels))).backward()
        gradients.append([probes[0].weight.grad for probes in (grid.probes, grid.twins)])
    assert [torch.allclose(*pair) for pair in zip(*gradients, strict=True)] == [False, True]


def test_the_twin_that_is_best_on_held_out_images_names_the_rate():
    grid, labels = linear_model(optimizer={"lr": [1, 2, 3]}), torch.arange(4)
    grid.set_training_labels(labels.numpy(), np.arange(2))
    grid.prepare(6)
    grid.probes[1].weight.data[:, :4] = grid.twins[2].weight.data[:, :4] = torch.eye(4)
    feats = torch.eye(12)[:4]
    grid.validation_step((feats, labels))
    grid.held_out_step(solo.batch.Batch(labels, [feats], labels))
    metrics = grid.validation_metrics()
    assert (metrics["best_lr"], metrics["val_acc1"], metrics["val_acc1_lr_2"]) == (3, 25, 100)
    grid.twins[0].weight.data = grid.twins[1].weight.data = grid.twins[2].weight.data / 2
    grid.validation_step((feats, labels))
    grid.held_out_step(solo.batch.Batch(labels, [feats], labels))
    assert grid.validation_metrics()["best_lr"] == 2  # the middle of those that tie


@pytest.mark.slow
def test_uneven_classes_count_alike_and_balanced_accuracy_leads(capsys):
    noise(train=(38, 2), val=(19, 1))
    once = ("optimizer.lr=0.01", "max_steps=1", "optimizer.global_batch_size=40")
    once += ("optimizer.name=sgd", "scheduler.name=none")
    plain, weighed = (linear(*once, f"probe.balance_classes={on}") for on in ("false", "true"))
    biases = [checkpoint(run)["state_dict"]["classifier.bias"][0] for run in (plain, weighed)]
    assert biases[0] > 1e-4 and abs(biases[1]) < 1e-3 * biases[0]
    verdict = summary_of(plain)["verdict"]
    assert "not clearly better than guessing: its balanced accuracy is 50.0%" in verdict
    assert "the largest class holds 95.0%" in verdict and verdict in capsys.readouterr().out


@pytest.mark.parametrize("recipe", ["linear/dinov2", "linear/mae", "finetune/imagenet"])
def test_the_papers_protocols_stay(recipe):
    probe = solo.load_config(recipe).probe
    assert (probe.holdout_fraction, probe.balance_classes) == (0, False)


def test_a_classifier_that_beats_guessing_is_told_so():
    summary = {"per_class_acc1": {"a": 90, "b": 70}, "val_balanced_acc_interval": [60, 90]}
    assert of_classifier(summary, 85).outcome == "better"


def test_knn_gives_balanced_accuracy_beside_the_largest_class(capsys):
    noise(train=(38, 2), val=(19, 1))
    words = ["knn", saved_backbone("m", "small_cnn"), "--train=train", "--val=val", "--workers=0"]
    assert main([*words, "--temperature=100"]) == 0
    assert "kNN balanced accuracy: 50.00%" in capsys.readouterr().out
    shutil.copy("val/rare/0.png", "train/rare/copy.png")
    Path("val/good/0.png").write_bytes(b"")
    assert main([*words, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["train_images"], found["val_images"], found["skipped_val_images"]) == (40, 19, 1)
    assert found["majority_acc1"] == pytest.approx(100 * 18 / 19) and len(found["warnings"]) == 2
    assert main([*words, "--max-skipped=0.01"]) == 2


def test_losing_12_of_300_images_is_worse():
    val = ArraySource("val", np.zeros((300, 1, 1, 1)), np.arange(300) % 3, list("abc"))
    before, after = (outcomes(300, np.arange(300), np.arange(300) < n) for n in (240, 228))
    summary = scorecard(val, after, before) | {"initial_val_knn_acc1": 80.0}
    assert Measure.of_validation(summary, 76.0).verdict().outcome == "worse"
    val.groups = 1 + np.arange(300) // 12  # the 12 are one patient's
    summary |= scorecard(val, after, before)
    assert Measure.of_validation(summary, 76.0).verdict().outcome == "too close to call"


def test_a_paired_change_can_be_balanced():
    classes = np.array([0] * 8 + [1] * 2)
    assert paired_change(classes == 0, classes >= 0).value == pytest.approx(0.2)
    assert paired_change(classes == 0, classes >= 0, classes=classes).value == pytest.approx(0.5)


@pytest.mark.slow
def test_the_verdict_is_paired_across_a_stop(images, capsys):
    cfg = tiny(images, knn_eval={"enabled": True}, max_steps=3)
    with stopped_after(1):
        solo.pretrain(cfg)
    summary = summary_of(solo.pretrain(cfg))
    change = summary["val_knn_acc1"] - summary["initial_val_knn_acc1"]
    assert summary["val_knn_change"]["value"] == pytest.approx(change)
    assert f"Verdict: {summary['verdict']}" in capsys.readouterr().out
    assert "Guessing gives 36.4%" in summary["verdict"]


@pytest.mark.slow
def test_a_run_counts_unreadable_validation_images_by_themselves():
    make_folders(Path(), train=130, val=12)
    for path in sorted(Path("val").glob("*/*"))[::2]:
        path.write_bytes(b"")
    with pytest.raises(solo.DataError, match=r"6 of the 12 images in data\.val_path"):
        solo.pretrain(tiny(Path(), max_steps=1))
    summary = summary_of(solo.pretrain(tiny(Path(), max_steps=1, data={"max_skipped": 0.5})))
    assert (summary["val_images"], summary["skipped_val_images"]) == (6, 6)


@pytest.mark.slow
def test_the_verdict_names_the_folders_and_never_rests_on_labels_that_were_learned():
    make_folders(Path(), train=40, val=0, classes=("week1", "week2"))
    data = {"train_path": "train", "num_classes": None}
    verdict = summary_of(solo.pretrain(tiny(None, data=data, **REPORTED)))["verdict"]
    assert "the folders week1 and week2 for classes" in verdict and "no_labels=true" in verdict
    verdict = summary_of(solo.pretrain(tiny(None, "supcon", data=data, **REPORTED)))["verdict"]
    assert "matches to their originals" in verdict


@pytest.mark.slow
def test_the_advice_follows_the_verdict(images, capsys):
    Path("c.yaml").write_text(json.dumps(tiny(images, max_steps=1, run_dir="run")))
    advice = {}
    for outcome in ("not measured", "too close to call", "worse"):
        if Path("run").exists():
            changed = summary_of("run") | {"verdict_outcome": outcome}
            Path("run/summary.json").write_text(json.dumps(changed))
        assert main(["pretrain", "-c", "c.yaml"]) == 0
        advice[outcome] = suggested(capsys.readouterr().out)
    commands = {outcome: [words[0] for words in each] for outcome, each in advice.items()}
    assert commands["not measured"] == ["linear", "embed", "export"]
    assert commands["worse"] == ["pretrain", "linear"]
    assert "max_steps=4" in advice["too close to call"][0]
    assert main([*advice["worse"][0], "--dry-run"]) == 0
    assert "base learning rate 0.02," in capsys.readouterr().out


@pytest.mark.slow
def test_a_run_from_weights_is_judged_on_more_images_and_must_beat_them(capsys):
    make_folders(Path(), train=80, val=0, classes=("a", "b"))
    config = tiny(None, data={"train_path": "train", "num_classes": None}, **REPORTED)
    config |= {"backbone": {"weights": saved_backbone("start", "small_cnn")}, "run_dir": "run"}
    Path("c.yaml").write_text(json.dumps(config))
    unchanged = ["optimizer.lr=0", "optimizer.global_batch_size=72"]
    assert main(["pretrain", "-c", "c.yaml", *unchanged]) == 0
    assert "among 72 training images" in Path("run/report.html").read_text()
    assert summary_of("run")["verdict_outcome"] == "too close to call"
    output = capsys.readouterr().out
    assert "Verdict: Too close to call" in output and "keep the starting weights" in output
    assert [words[0] for words in suggested(output)] == ["pretrain"]


def scored_runs(images, model, folder):
    pretrained = tiny(images, knn_eval={"enabled": True}, max_steps=2, run_dir=f"{folder}/knn")
    config = {key: pretrained[key] for key in ("data", "precision", "report", "accelerator")}
    config |= {"pretrained_feature_extractor": model, "max_steps": 3, "run_dir": f"{folder}/linear"}
    config |= {"optimizer": {"global_batch_size": 32, "lr": [0.001, 0.1]}}
    return [solo.pretrain(pretrained), solo.linear(config)]


@pytest.mark.matrix
def test_two_ranks_choose_and_judge_as_one_does():
    images = make_folders(Path.cwd(), train=70, val=45, classes=("a", "a", "b"))
    model = saved_backbone(Path.cwd() / "model", "small_cnn")
    shared = on_ranks(2, scored_runs, images, model, Path.cwd() / "two")
    for ours, alone in zip(shared, scored_runs(images, model, "one"), strict=True):
        assert_same_run(ours, alone)
        for key in ("verdict", "val_knn_change", "best_lr"):
            assert summary_of(ours).get(key) == summary_of(alone).get(key)
