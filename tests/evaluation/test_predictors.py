"""`solo evaluate` on predictors as they are, and the reports of `solo finetune`."""

import csv
import functools
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
from PIL import Image

import solo
from solo.cli import main
from solo.data.decode.masks import Mask
from solo.data.infer.mask_values import survey
from solo.errors import ConfigError, DataError
from solo.eval.mask_reading import TrainedClasses
from solo.evaluation.metrics import ACCURACY
from solo.sweeps import metrics as sweep_metrics
from tests.shapes import TASKS, learning, tiny_finetuning, write_shapes
from tests.support import saved_backbone

QUICK = {"workers": 0, "device": "cpu"}
EACH_TASK = [
    pytest.param(task, marks=[] if task in ("classes", "segmentation") else pytest.mark.matrix)
    for task in TASKS
]
KEYS = {
    "classes": {"balanced_accuracy": "val_balanced_acc", "accuracy": "val_acc1"},
    "multilabel": {"mAP": "val_map", "AUROC": "val_auroc"},
    "regression": {"r2": "val_r2", "MAE": "val_mae"},
    "segmentation": {"mIoU": "val_miou", "pixel_accuracy": "val_pixel_acc"},
    "detection": {"mAP": "val_map", "mAP50": "val_map50"},
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """From a task to (its images, a run with its report)."""

    @functools.cache
    def of(task):
        root = write_shapes(
            tmp_path_factory.mktemp(task), task, val=40 if task == "detection" else 10
        )
        more = {}
        if task == "segmentation":
            more = {"data": {"mask_values": "0=ground,1=square,2=disc"}}
        steps = 80 if task == "detection" else 8
        config = learning(root, run_dir=str(root / "run"), max_steps=steps, task=task, **more)
        return root, solo.finetune(config | {"report": {"enabled": True}})

    return of


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved_backbone(tmp_path_factory.mktemp("model"), "vit_tiny", 16, embed_dim=24, depth=1)


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def edited(run, name, **fields):
    """A copy whose predictor.json says something else."""
    path = Path(shutil.copytree(run, name), "predictor.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return name


def remapped(root, name, table):
    """A copy of the validation images, whose masks have other values."""
    for path in Path(shutil.copytree(root / "val", name), "masks").iterdir():
        values = np.asarray(Image.open(path), int)
        new = np.select([values == old for old in table], list(table.values()), values)
        Image.fromarray(new.astype(np.uint8)).save(path)
    return name


@pytest.mark.parametrize("task", EACH_TASK)
def test_one_predictor_gets_the_scores_of_its_run(trained, task, capsys):
    root, run = trained(task)
    summary = summary_of(run)
    capsys.readouterr()
    words = [str(run), f"--val={root / 'val'}", "--out=out", "--workers=0", "--json"]
    assert main(["evaluate", *words]) == 0
    found = json.loads(capsys.readouterr().out)
    [result] = found["results"]
    scale = 100 if task == "multilabel" else 1
    for metric, key in KEYS[task].items():
        ours = [result["metrics"][metric][end] * scale for end in ("score", "low", "high")]
        theirs = [summary[key], *summary[f"{key}_interval"]]
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-3)
        assert found["guessing"][metric] * scale == pytest.approx(summary["guessing"][key], 1e-4)
    assert summary[summary["headline"]] and found["task"] == task
    page = Path("out/report.html").read_text()
    assert "not the seed" in page and "<img" in page and str(root.parent) not in page
    assert solo.evaluate("out", val=root / "val", **QUICK).as_json()["results"][0] == result | {
        "model": "out"
    }
    with pytest.raises(DataError, match="has learned from the labels of 24 of the 24"):
        solo.evaluate("out", val=root / "train", **QUICK)


@pytest.mark.parametrize("task", EACH_TASK)
def test_a_runs_report_is_drawn_again(trained, task):
    _, run = trained(task)
    summary, page = summary_of(run), (run / "report.html").read_text()
    assert "guessing gives" in summary["verdict"] and summary["verdict_outcome"] != "not measured"
    pictures = {"segmentation": 3, "detection": 2}.get(task, 1) * len(summary["worst"])
    assert page.count("<img") == pictures > 0
    assert all(f"<th>{name}</th>" in page for name in summary["classes"])
    assert not any(words in page for words in ("Linear", "Effective rank", "view matching"))
    assert str(run.parent.parent) not in page
    assert solo.report(run, "again.html").read_text() == page


def test_runs_and_sweeps_compare_by_their_headline(trained):
    _, run = trained("segmentation")
    page = solo.report([run, shutil.copytree(run, "other")], "both.html").read_text()
    assert '<th>Run</th><th class="number">mIoU, %' in page
    for task, key in (("segmentation", "val_miou"), ("classes", "val_balanced_acc")):
        summary = summary_of(trained(task)[1])
        assert sweep_metrics.ranking("auto", summary, sweep_metrics.own_scores([summary])) == key


def test_a_changed_image_is_not_shown_as_a_mistake(trained):
    root, run = trained("classes")
    shutil.copytree(root, "copy")
    config = Path("copy/run/config.yaml")
    config.write_text(config.read_text().replace(str(root), str(Path("copy").absolute())))
    Image.new("RGB", (9, 9)).save(Path("copy/val", summary_of(run)["worst"][0]["image"]))
    with pytest.raises(DataError, match="is gone, or has changed"):
        solo.report("copy/run")


def test_classes_match_by_name_in_any_order(trained):
    root, run = trained("classes")
    names = summary_of(run)["classes"]
    turned = edited(run, "turned", names=names[::-1])
    head = safetensors.torch.load_file("turned/head.safetensors")
    safetensors.torch.save_file({k: v.flip(0) for k, v in head.items()}, "turned/head.safetensors")
    fewer = edited(run, "fewer", names=["other" if name == "disc" else name for name in names])
    found = solo.evaluate([run, turned, fewer], val=root / "val", out="out", **QUICK)
    same = found.differences[0]
    assert (same.interval.value, same.outcome) == (0, "too close to call")
    assert any("fewer does not know disc" in warning for warning in found.warnings)
    with solo.predict(fewer, root / "val", "p.csv", **QUICK).open() as file:
        hits = [Path(row["path"]).parent.name == row["label"] for row in csv.DictReader(file)]
    assert found.score(fewer, metric=ACCURACY).value == pytest.approx(100 * np.mean(hits))
    assert "beside turned: too close to call (" in str(found)
    for wrong, cause in ((["a", "b", "c"], "knows only"), (["Disc", "b", "c"], "spell them alike")):
        with pytest.raises(DataError, match=cause):
            solo.evaluate(edited(run, cause, names=wrong), val=root / "val", **QUICK)


@pytest.mark.matrix
def test_a_worse_detector_is_called_worse(trained):
    root, run = trained("detection")
    swapped = edited(run, "swapped", names=summary_of(run)["classes"][::-1])
    found = solo.evaluate([swapped, run], root / "train", root / "val", **QUICK)
    [difference] = found.differences
    assert (found.best, difference.outcome) == (str(run), "worse")
    assert difference.interval.value == pytest.approx(
        found.score(swapped).value - summary_of(run)["val_map"], abs=1e-3
    )
    assert "To probe its backbone, give swapped/backbone" in str(found)


def test_masks_are_never_renumbered_in_silence(trained):
    root, run = trained("segmentation")
    expected = pytest.approx(summary_of(run)["val_miou"], abs=1e-3)

    def miou(val, predictor=run, **options):
        found = solo.evaluate(predictor, val=val, **QUICK, **options)
        return found.score(found.best).value

    swapped = remapped(root, "swapped", {1: 2, 2: 1})
    assert miou(swapped, mask_values="2=square,1=disc") == expected != miou(swapped)
    other_void = remapped(root, "void", {255: 7})
    with pytest.raises(DataError, match="hold 7, which is no class"):
        miou(other_void)
    assert miou(other_void, ignore_label=7) == expected
    bare = edited(run, "bare", names=["0", "1", "2"], stated_mask_values=None)
    assert miou(root / "val", bare) == expected
    with pytest.raises(DataError, match="value 0 means '0' to bare, but 'ground'"):
        miou(root / "val", [run, bare])
    both = solo.evaluate([run, bare], val=root / "val", mask_values="0=ground,1=square,2=disc")
    assert both.differences[0].interval.value == 0
    # Without the other masks, 255 looks like a void.
    greys = {"names": ["0", "1", "255"], "mask_values": [[0], [1], [255]]}
    greys = edited(run, "greys", **greys, stated_mask_values="7=ignore")
    assert miou(remapped(root, "grey", {2: 255, 255: 7}), greys) == expected


@pytest.mark.parametrize(
    "task", ["classes", pytest.param("segmentation", marks=pytest.mark.matrix)]
)
def test_probes_stand_beside_a_finetuned_run(trained, model, task):
    root, run = trained(task)
    sides = root / "train", root / "val"
    found = solo.evaluate([run, model], *sides, shots=1, draws=2, out="out", **QUICK)
    alone = solo.evaluate(model, *sides, shots="all", out="probe", **QUICK)
    own = summary_of(run)[KEYS[task][found.metric.name]]
    assert found.score(str(run)).value == pytest.approx(own, abs=1e-3)
    assert found.score(str(model)) == alone.score(str(model)) and found.shots == [1, "all"]
    assert {d.shots for d in found.differences if d.model == str(run)} == {"all"}
    assert "scored with its own head" in str(found) and Path("out/best/predictor.json").exists()
    again = solo.evaluate("probe/best", val=sides[1], **QUICK)
    assert again.score("probe/best", metric=alone.metric).value == pytest.approx(
        alone.score(str(model)).value
    )
    with pytest.raises(DataError, match="probe/best has learned from the labels of 24"):
        solo.evaluate("probe/best", val=sides[0], **QUICK)


@pytest.mark.matrix
def test_a_linear_run_is_not_scored_on_its_training_images(trained, model):
    root, _ = trained("classes")
    shutil.copytree(root / "train", "train")
    config = tiny_finetuning(root, data={"train_path": "train"})
    keys = ("data", "optimizer", "max_steps", "accelerator", "report", "enable_progress_bar")
    run = solo.linear({key: config[key] for key in keys} | {"backbone": {"weights": str(model)}})
    found = solo.evaluate(run, val=root / "val", out="out", **QUICK)
    assert found.score(str(run), metric=ACCURACY).value == pytest.approx(
        summary_of(run)["val_acc1"]
    )
    assert not found.warnings and "out/best" not in str(found)
    with pytest.raises(DataError, match="has learned from the labels of 24"):
        solo.evaluate(run, val=root / "train", **QUICK)
    shutil.rmtree("train")
    assert "does not list of which" in solo.evaluate(run, val=root / "train", **QUICK).warnings[0]


def test_leaked_and_unreadable_images_are_left_out(trained):
    root, run = trained("classes")
    shutil.copytree(root / "val", "val")
    copy = next((root / "train" / "disc").iterdir())
    Image.open(copy).save("val/disc/copy.bmp")
    Path("val/disc/0000.png").write_bytes(copy.read_bytes()[:60])
    found = solo.evaluate(run, val="val", **QUICK)
    assert (found.val_images, found.skipped_val_images) == (10, 1)
    assert found.score(str(run), metric=ACCURACY).value == pytest.approx(
        summary_of(run)["val_acc1"]
    )
    with pytest.raises(DataError, match="--max-skipped"):
        solo.evaluate(run, val="val", max_skipped=0, **QUICK)


@pytest.mark.matrix
def test_what_cannot_be_compared_is_refused(trained, model):
    (boxes, detector), (classes, classifier) = trained("detection"), trained("classes")
    sides = {"train": boxes / "train", "val": boxes / "val"}
    cases = [
        ([model], sides, "solo finetune"),
        ([model], sides | {"task": "detection"}, "solo finetune"),
        ([detector, model], sides, "solo finetune"),
        ([model], {"val": classes / "val"}, "add --train"),
        ([detector, classifier], {"val": boxes / "val"}, "cannot be compared"),
        ([detector, classifier], sides, "cannot be compared"),
        ([detector], {"val": classes / "val"}, "is scored on boxes, but --val has classes"),
        ([classifier], {"val": classes / "val", "shots": 1}, "--shots is for probes"),
        ([classifier], {"val": classes / "val", "task": "regression"}, "is for classes"),
        ([classifier], {}, "--val is needed"),
    ]
    for models, arguments, cause in cases:
        with pytest.raises((ConfigError, DataError), match=cause):
            solo.evaluate(models, **arguments, **QUICK)
    with pytest.raises(ConfigError, match="solo finetune"):
        solo.benchmark(model, {"a": sides["train"]}, "table", val={"a": sides["val"]}, **QUICK)
    found = solo.evaluate(detector, classes / "train", classes / "val", shots="all", **QUICK)
    assert not found.predictors and "so its backbone is probed" in found.warnings[0]


def test_polygons_keep_their_names_under_a_predictors_values():
    found, _ = survey(Mask(np.arange(3).repeat(4).reshape(3, 4)), "a.json")
    polygons = replace(found, names={0: "background", 1: "disc", 2: "square"})
    names = ["ground", "square", "disc"]
    values = TrainedClasses(names, [0, 1, 2], "0=ground,1=square,2=disc").read([polygons])
    assert [values.names[number] for number in values.tables[0]] == ["ground", "disc", "square"]
    assert "background=ground" in values.notes[0]
    values = TrainedClasses(["none", "a, b", "c"], [0, 1, 2], "").read([found])
    assert values.names == ["none", "a, b", "c"] and "0=none" in values.notes[0]


def test_a_patient_of_the_training_images_is_not_scored(trained):
    root, _ = trained("classes")
    for split in ("train", "val"):
        paths = sorted((root / split).glob("*/*.png"))
        rows = [[path, path.parent.name, f"{split}{n}"] for n, path in enumerate(paths)]
        with open(f"{split}.csv", "w", newline="") as file:
            csv.writer(file).writerows([["path", "label", "patient_id"], *rows])
    data = {"train_path": "train.csv", "val_path": "val.csv"}
    run = solo.finetune(tiny_finetuning(root, data=data, max_steps=1))
    Path("later.csv").write_text(Path("val.csv").read_text().replace(",val3", ",train3"))
    found = solo.evaluate(run, val="later.csv", **QUICK)
    assert found.val_images == 9 and "Those are not scored" in found.warnings[0]


@pytest.mark.matrix
def test_in_a_bucket_and_on_two_processes(trained, bucket):
    root, run = trained("segmentation")
    bucket.put_folder(run, "run")
    bucket.put_folder(root / "val", "val")
    places = {"val": f"{bucket}/val", "out": f"{bucket}/out"}
    found = solo.evaluate(f"{bucket}/run", **places, devices=2, **QUICK)
    assert found.score(found.best).value == pytest.approx(summary_of(run)["val_miou"], abs=1e-3)
    assert {"out/report.html", "out/best/head.safetensors"} <= set(bucket.keys())


@pytest.mark.gpu
@pytest.mark.matrix
@pytest.mark.parametrize("task", ["classes", "segmentation", "detection"])
def test_on_a_gpu(trained, task):
    root, run = trained(task)
    found = solo.evaluate(run, val=root / "val", out="out", device="cuda", workers=0)
    own = summary_of(run)[KEYS[task][found.metric.name]]
    assert found.score(str(run)).value == pytest.approx(own, abs=1)
