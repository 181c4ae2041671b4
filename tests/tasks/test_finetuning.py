"""`solo finetune`: its views and targets, its defaults, its guarantees and its refusals."""

import csv
import json
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from lightning.pytorch import Callback
from PIL import Image

import solo
from solo import checkpoints, storage
from solo.api import config_for
from solo.cli import main
from solo.config.auto import DatasetStats, TargetStats
from solo.data.augment import draws
from solo.data.augment.supervised import Supervised
from solo.data.order import Job
from solo.errors import ConfigError, DataError, Interrupted
from solo.eval.findings import hardest
from solo.nn.detector import Locations
from solo.plan.finetuning import fit_to_targets
from solo.tasks.finetuning.model import FineTuner
from solo.tasks.finetuning.rare_classes import logit_shifts
from tests.shapes import TASKS, learning, tiny_finetuning, write_shapes
from tests.support import assert_same_run, checkpoint, on_ranks, saved_backbone

DENSE = ["segmentation", "detection"]
NARROW = {"method_kwargs": {"channels": 64}}
ALL_TURNS = {
    "crop_size": 32,
    "rrc": {"crop_min_scale": 0.5},
    **{name: {"prob": 0.5} for name in ("horizontal_flip", "vertical_flip", "rotate90")},
}


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    return {task: write_shapes(root / task, task) for task in TASKS}


def config(shapes, task, backbone="cnn", **changes):
    return tiny_finetuning(shapes[task], backbone, **(NARROW if task in DENSE else {}) | changes)


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())


class Keep(Callback):
    def __init__(self):
        self.batches = []

    def on_train_batch_start(self, trainer, model, batch, _):
        mean, std = (torch.tensor(v).view(3, 1, 1) for v in (model.spec.mean, model.spec.std))
        red, green, _ = (batch.views[0] * std + mean).unbind(1)
        seen = (red - green > 0.35) + 2 * (green - red > 0.3)  # the class that each pixel shows
        self.batches.append((seen, batch.extras))


def seen_and_targets(shapes, task, executor):
    keep = Keep()
    changes = {"augmentations": [ALL_TURNS], "data": {"executor": executor}, "max_steps": 6}
    solo.finetune(config(shapes, task, check_val_every_n_epoch=0, **changes), callbacks=keep)
    return keep.batches


@pytest.mark.parametrize("executor", ["workers", "device"])
def test_a_mask_moves_with_its_image(shapes, executor):
    for seen, extras in seen_and_targets(shapes, "segmentation", executor):
        masks = extras["solo/masks"]
        assert extras["solo/count"] == (masks < 3).sum()
        objects = ((masks > 0) | (seen > 0)) & (masks < 3)
        assert (masks == seen)[objects].double().mean() > 0.95  # a pixel's shift gives 0.87


@pytest.mark.parametrize("executor", ["workers", "device"])
def test_a_box_moves_with_its_image(shapes, executor):
    centres, strides, _ = Locations.of((32, 32))
    overlaps = []
    for seen, extras in seen_and_targets(shapes, "detection", executor):
        names = [2, 1]  # disc and square
        for image, place in (extras["solo/labels"] >= 0).nonzero():
            sides = extras["solo/distances"][image, place] * strides[place]
            box = torch.cat([centres[place] - sides[:2], centres[place] + sides[2:]])
            left, top, right, bottom = box.round().int().tolist()
            shown = seen[image] == names[extras["solo/labels"][image, place]]
            inside = shown[top:bottom, left:right]
            overlaps.append((inside.any(0).double().mean() * inside.any(1).double().mean()).item())
    assert len(overlaps) > 50
    assert np.mean(overlaps) > 0.95


def test_crops_lie_in_the_image_and_find_rare_classes():
    view = solo.load_config({"augmentations": [{"crop_size": 64, "num_crops": 2}]}).augmentations[0]
    view.num_crops, view.rrc.crop_min_scale = 1, 0.6
    sizes = np.random.default_rng(0).integers(1, 3000, (3000, 2))
    points = sizes * 9 // 10
    job = Job(0, np.arange(len(sizes)))
    rows = Supervised([view], 0, 1.0, lambda index: points[index][None]).rows(job, sizes)[0]
    corner, extent = rows[:, : draws.HEIGHT], rows[:, draws.HEIGHT : draws.WIDTH + 1]
    assert (corner >= 0).all() and (extent >= 1).all() and (corner + extent <= sizes).all()
    large = sizes.min(1) > 1000
    holds = ((corner <= points) & (points < corner + extent)).all(1)
    assert 0.29 < holds[large].mean() < 0.38
    assert 0.57 < extent[large].prod(1).min() / 64**2 < 0.63


def resolved(task, names=("a", "b"), shape=(480, 640), size=None, images=205, overrides=()):
    stats = DatasetStats(480, [0.5] * 3, [0.2] * 3, 2, images)
    stats = DatasetStats(
        **vars(stats) | {"targets": TargetStats(task, list(names), shape, size, 70)}
    )
    cfg = config_for("finetune", None, ["backbone.weights=MODEL", *overrides])
    return fit_to_targets(cfg, stats, (224, 224), None)


def test_the_defaults_follow_from_the_targets():
    cells = resolved("detection", size=40)
    assert (cells.augmentations[0].crop_size, cells.method_kwargs.max_boxes) == ((256, 320), 140)
    assert (cells.optimizer.global_batch_size, cells.max_epochs) == (8, 20)
    assert resolved("detection", size=12).augmentations[0].crop_size == (480, 640)
    assert resolved("detection", shape=(3000, 4000), size=30).augmentations[0].crop_size == (
        896,
        1184,
    )
    assert resolved("segmentation", size=3).method_kwargs.scale == 1
    assert resolved("segmentation", shape=(2240, 3000), size=600).method_kwargs.scale == 0.1
    assert resolved("segmentation", shape=(112, 112), size=3).method_kwargs.scale == 2
    sizes = [resolved("classes", images=n).optimizer.global_batch_size for n in (5, 3000, 10**6)]
    assert sizes == [4, 16, 64]
    stated = resolved("classes", images=10**6, overrides=["optimizer.global_batch_size=8"])
    assert stated.optimizer.global_batch_size == 8


def test_no_default_view_changes_the_answer():
    def flips(*names, **more):
        return resolved("classes", names, **more).augmentations[0].horizontal_flip.prob

    assert [flips("left_lung", "heart"), flips("TurnRight", "stop"), flips("a", "LEFT")] == [0] * 3
    assert flips("bright", "cleft", "upright") == 0.5
    assert flips("left", "right", overrides=["augmentations.0.horizontal_flip.prob=0.5"]) == 0.5
    [view] = resolved("regression").augmentations
    assert (view.horizontal_flip.prob, view.color_jitter.prob, view.rrc.crop_min_scale) == (0, 0, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "metric", "least"),
    [
        pytest.param("classes", "val_balanced_acc", 70, marks=pytest.mark.matrix),
        pytest.param("multilabel", "val_map", 90, marks=pytest.mark.matrix),
        pytest.param("regression", "val_r2", 0.3, marks=pytest.mark.matrix),
        ("segmentation", "val_miou", 65),
        ("detection", "val_map50", 60),
    ],
)
def test_it_learns_and_evaluate_agrees(task, metric, least):
    root = write_shapes(Path("shapes").absolute(), task, 64, 21)
    whole = {
        "augmentations": [{"crop_size": 32, "rrc": {"enabled": False}}],
        "optimizer": {"lr": 0.6},
    }
    run = solo.finetune(learning(root, **(NARROW if task in DENSE else whole)))
    found = summary(run)
    assert found["task"] == task
    assert found[metric] > least
    evaluation = solo.evaluate(run, val=root / "val")
    scores = [interval.value for interval in evaluation.results[0].scores.values()]
    scale = 100 if task == "multilabel" else 1
    assert any(scale * score == pytest.approx(found[metric], abs=1e-3) for score in scores)


def finetune_all(configs):
    return {name: solo.finetune(config) for name, config in configs.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "cases",
    [
        pytest.param([("segmentation", "cnn", "fsdp"), ("detection", "cnn", "ddp")], id="some"),
        pytest.param(
            [
                *((task, "vit", "ddp") for task in TASKS),
                *((task, "cnn", "fsdp") for task in ("classes", "regression", "detection")),
                ("segmentation", "cnn", "ddp"),
            ],
            id="others",
            marks=pytest.mark.matrix,
        ),
    ],
)
def test_two_ranks_give_the_result_of_one(shapes, cases):
    """The ranks get different numbers of objects, labelled pixels and validation images."""
    configs = {case: config(shapes, *case[:2], run_dir="-".join(case)) for case in cases}
    spread = {
        c: cfg | {"run_dir": f"two/{cfg['run_dir']}", "strategy": c[2]}
        for c, cfg in configs.items()
    }
    alone, shared = finetune_all(configs), on_ranks(2, finetune_all, spread)
    for case in cases:
        assert_same_run(alone[case], shared[case], 1e-7)
        heads = [
            checkpoints.read_tensors(run[case] / "head.safetensors") for run in (alone, shared)
        ]
        torch.testing.assert_close(*heads)


@pytest.mark.parametrize("task", ["classes", *DENSE])
def test_accumulation_counts_over_the_whole_step(shapes, task):
    whole = config(shapes, task, "vit", max_steps=2, check_val_every_n_epoch=0)
    runs = [
        solo.finetune(whole | {"accumulate_grad_batches": n, "run_dir": f"r{n}"}) for n in (1, 4)
    ]
    torch.testing.assert_close(*(checkpoint(run)["state_dict"] for run in runs), atol=1e-8, rtol=0)


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, model, *_):
        if model.step == self.step:
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classes", "regression", *DENSE])
def test_it_resumes_exactly(shapes, task):
    cfg = config(shapes, task, run_dir="stopped")
    with pytest.raises(Interrupted):
        solo.finetune(cfg, callbacks=StopAt(2))
    assert not Path("stopped/predictor.json").exists()
    resumed, whole = solo.finetune(cfg), solo.finetune(cfg | {"run_dir": "whole"})
    assert_same_run(resumed, whole, 0)
    for name in ("predictor.json", "head.safetensors", "per_class.csv"):
        assert (resumed / name).read_bytes() == (whole / name).read_bytes()
    model = FineTuner.load_from_checkpoint(resumed / "last.ckpt")
    assert (model.step, model.cfg.task) == (4, task)


@pytest.mark.slow
def test_workers_make_the_same_targets(shapes):
    cfg = config(shapes, "detection", max_steps=2)
    runs = [solo.finetune(cfg, [f"data.num_workers={n}", f"run_dir=r{n}"]) for n in (0, 2)]
    assert_same_run(*runs, 0)


def correct(folder, task):
    if task == "segmentation":
        with Image.open(path := min(folder.glob("masks/*"))) as mask:
            mask.putpixel((30, 30), (mask.getpixel((30, 30)) + 1) % 3)
            mask.save(path)
    elif task == "detection":
        path = sorted(folder.glob("Annotations/*"))[3]
        path.write_text(path.read_text().replace("</xmin>", ".5</xmin>"))
    else:
        path = folder / "metadata.csv"
        path.write_text(path.read_text().replace(".5", ".25", 1))


@pytest.mark.parametrize("task", ["regression", *DENSE])
def test_a_run_is_not_taken_for_one_on_corrected_targets(shapes, task):
    root = Path(shutil.copytree(shapes[task], "images")).absolute()
    cfg = tiny_finetuning(root, run_dir="run", max_steps=1)
    solo.finetune(cfg)
    if task == "regression":
        with pytest.raises(ConfigError, match=r"data\.fit: 'whole' there"):
            solo.finetune(cfg, ["data.fit=center"])
    correct(root / "val", task)
    with pytest.raises(ConfigError, match="scores are out of date"):
        solo.finetune(cfg)
    correct(root / "train", task)
    with pytest.raises(ConfigError, match="has changed since"):
        solo.finetune(cfg)


class Rates(Callback):
    def on_train_start(self, trainer, model):
        self.factors = {
            group["name"]: group["lr_factor"] for group in trainer.optimizers[0].param_groups
        }
        self.lr = model.cfg.optimizer.lr * 8 / 256
        self.is_relative = model.cfg.optimizer.relative_lr


def test_the_head_and_a_pretrained_backbone_have_their_own_learning_rates(shapes):
    model = saved_backbone("MODEL", "vit_tiny", 32, patch_size=16, embed_dim=12, depth=1)
    keys = [f"data.train_path={shapes['classes']}", "max_steps=1", "report.enabled=false"]

    def rates(*more, **objects):
        solo.finetune(None, [*keys, *more], callbacks=(seen := Rates()), **objects)
        return pytest.approx((seen.lr, seen.lr * seen.factors["head"], seen.is_relative), rel=0.01)

    assert rates(f"backbone.weights={model}") == (1.47e-5, 1.77e-3, True)
    assert rates(backbone=solo.load_backbone(model)) == (1.47e-5, 1.77e-3, True)
    assert rates("backbone.name=small_cnn") == (1.77e-3, 1.77e-3, False)
    cnn = saved_backbone("CNN", "small_cnn", 32)
    assert rates(f"backbone.weights={cnn}") == (5.9e-5, 7.07e-3, True)
    stated = ["optimizer.lr=0.0032", "method_kwargs.head_lr=0.01"]
    assert rates(f"backbone.weights={model}", *stated) == (1e-4, 0.01, False)


def test_a_dataset_of_numbers_is_refused_for_what_it_is():
    items = [(np.full((8, 8, 3), n, np.uint8), n / 3) for n in range(9)]
    with pytest.raises(DataError, match="gives no classes"):
        solo.finetune({"backbone": {"name": "small_cnn"}}, dataset=items, val_dataset=items)


@pytest.mark.parametrize("task", ["multilabel", *DENSE])
def test_an_unreadable_image_takes_its_targets_with_it(shapes, task):
    root = Path(shutil.copytree(shapes[task], "images")).absolute()
    for name in ("train/images/0003.png", "val/images/1002.png"):
        (root / name).write_bytes((root / name).read_bytes()[:200])
    found = summary(solo.finetune(tiny_finetuning(root, max_steps=3, data={"max_skipped": 0.2})))
    assert (found["skipped_images"], found["val_images"], found["skipped_val_images"]) == (2, 6, 1)


def test_classes_beside_masks_spread_the_held_out_images_or_are_the_task(shapes):
    for number, image in enumerate(sorted((shapes["segmentation"] / "train/images").iterdir())):
        folder = Path("parts", "ab"[number % 2])
        for kind in ("images", "masks"):
            (folder / kind).mkdir(parents=True, exist_ok=True)
            shutil.copy(image.parents[1] / kind / image.name, folder / kind)
    data = {"train_path": "parts", "val_path": None, "val_fraction": 0.25}
    cfg = tiny_finetuning(Path(), data=data, max_steps=1)
    for task, names in (("auto", ["0", "1", "2"]), ("classes", ["a", "b"])):
        found = summary(solo.finetune(cfg | {"task": task}))
        assert (found["classes"], found["train_images"], found["val_images"]) == (names, 18, 6)


@pytest.mark.parametrize(
    ("task", "overrides", "message"),
    [
        ("classes", ["task=detection"], "needs boxes, but data.train_path has classes"),
        ("classes", ["data.val_path=null"], "data.val_fraction=0.2"),
        ("classes", ["method_kwargs.scale=2"], "is for segmentation, and the task is classes"),
        ("classes", ["finetune=false"], "is for `solo linear`"),
        ("classes", ["scheduler.name=reduce"], "steer training"),
        ("classes", ["mixup=1"], "mixup is for `solo linear`"),
        ("regression", ["label_smoothing=0.1"], "the task is regression"),
        ("segmentation", ["augmentations.0.rand_augment=rand-m9"], "in line with the pixels"),
        ("segmentation", ["method_kwargs.channels=80"], "multiple of 32"),
        ("segmentation", ["data.mask_values=1-255=ignore"], "two classes or more"),
        ("detection", ["data.fit=center"], "in line with the pixels"),
        ("detection", ["augmentations.0.num_crops=2"], "takes 1 views"),
    ],
)
def test_what_cannot_work_is_refused_before_a_folder_is_made(shapes, task, overrides, message):
    with pytest.raises((ConfigError, DataError), match=message):
        solo.finetune(tiny_finetuning(shapes[task], run_dir="run"), overrides)
    assert not Path("run").exists()


def test_the_command_needs_only_weights_and_images(shapes, capsys):
    images = f"data.train_path={shapes['detection']}"
    assert main(["finetune", images]) == 2
    assert "backbone.weights is not set" in capsys.readouterr().err
    saved_backbone("MODEL", "vit_tiny", 32, patch_size=16, embed_dim=12, depth=1)
    words = ["finetune", "backbone.weights=MODEL", images, "augmentations.0.crop_size=32"]
    assert main([*words, "--dry-run"]) == 0
    assert "task: detection" in capsys.readouterr().out
    assert main([*words, "max_steps=1", "run_dir=run"]) == 0
    assert re.search(r"Step 1/1: .*, mAP \d", capsys.readouterr().out)
    assert {"val_map", "val_map50", "verdict"} <= summary("run").keys()
    assert Path("run/report.html").exists()
    assert main(["export", "run", "--out", "model"]) == 2
    assert "--format timm cannot" in capsys.readouterr().err
    assert main(["finetune", "--config", "run/config.yaml", "run_dir=run"]) == 0
    assert "already finished" in capsys.readouterr().out


@pytest.mark.matrix
@pytest.mark.parametrize("task", ["classes", *DENSE])
def test_it_is_estimated(shapes, task):
    estimate = solo.estimate(config(shapes, task), task="finetune")
    assert estimate.step_seconds > 0 and estimate.host_bytes > 0


@pytest.mark.slow
def test_images_and_the_run_may_be_in_a_bucket(shapes, bucket):
    bucket.put_folder(shapes["segmentation"], "shapes")
    paths = {f"{side}_path": f"{bucket}/shapes/{side}" for side in ("train", "val")}
    cfg = config(shapes, "segmentation", max_steps=2)
    solo.finetune(cfg, [f"run_dir={bucket}/run", *(f"data.{k}={v}" for k, v in paths.items())])
    local = solo.finetune(cfg)
    stored = Path(storage.local_file(f"{bucket}/run/head.safetensors")).read_bytes()
    assert stored == (local / "head.safetensors").read_bytes()


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("task", ["multilabel", *DENSE])
def test_on_a_gpu(shapes, task):
    """On the pretend one, this also fails if a training step waits for the device."""
    gpu = {"accelerator": "gpu", "devices": 1, "compile": False, "deterministic": True}
    cfg = config(shapes, task, log_every_n_steps=4, data={"executor": "workers"})
    try:
        runs = [solo.finetune(cfg | {"run_dir": "gpu"} | gpu), solo.finetune(cfg)]
    finally:
        torch.use_deterministic_algorithms(False)
    weights = [checkpoint(run)["state_dict"] for run in runs]
    torch.testing.assert_close(*weights, atol=1e-6, rtol=1e-6)


@pytest.mark.matrix
def test_a_classifiers_onnx_takes_an_image_and_gives_the_answer_of_predict(shapes):
    run = solo.finetune(config(shapes, "classes"))
    assert main(["export", str(run), "--out", "model.onnx"]) == 0
    session = onnxruntime.InferenceSession("model.onnx")
    with solo.predict(run, shapes["classes"] / "val", "answers.csv").open() as file:
        for row in csv.DictReader(file):
            pixels = np.asarray(Image.open(row["path"]))
            [[chances]] = session.run(["probabilities"], {"image": pixels})
            wanted = [float(row[f"p_{name}"]) for name in summary(run)["classes"]]
            assert chances == pytest.approx(wanted, abs=1e-4)


class Labels(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, model, batch, _):
        self.seen += batch.targets.tolist()


def test_uneven_classes_are_drawn_equally_often(shapes):
    cfg = config(shapes, "classes", max_steps=3, check_val_every_n_epoch=0)
    counts = []
    for balances in (True, False):
        solo.finetune(
            cfg, [f"method_kwargs.balance_classes={balances}"], callbacks=(own := Labels())
        )
        counts.append(np.bincount(own.seen).tolist())
    assert counts[0] == [8, 8, 8] and counts[1][1] == 3  # of empty scenes


def test_a_class_with_the_best_score_is_not_among_the_hardest():
    def recalls(*values):
        return hardest({name: {"recall": value} for name, value in zip("abc", values, strict=True)})

    assert recalls(100.0, 50.0, 100.0) == "Hardest by recall: b (50.0%)."
    assert recalls(100.0, None, 100.0) == ""


def test_only_a_network_that_fits_its_images_favours_the_classes_with_few():
    counts = np.array([5, 50, 50_000, 500_000, 0])
    assert logit_shifts(counts, 0.7) == pytest.approx(0)
    loose, close = logit_shifts(counts, 0.3), logit_shifts(counts, 0.01)
    assert close[0] > loose[0] > loose[1] > 0
    assert close[2:] == pytest.approx(0, abs=0.01)
    assert np.isfinite(logit_shifts(counts, 0.0)).all()


@pytest.mark.parametrize("balances", [True, False])
def test_rare_classes_are_raised_alike_in_validation_and_in_the_predictor(shapes, balances):
    root = shapes["classes"]
    cfg = learning(root, optimizer={"lr": 0.6}, method_kwargs={"balance_classes": balances})
    run = solo.finetune(cfg | {"augmentations": [{"crop_size": 32, "rrc": {"enabled": False}}]})
    head = checkpoints.read_tensors(run / "head.safetensors")
    disc, empty, square = head["bias"] - checkpoint(run)["state_dict"]["head.bias"]
    assert empty > max(disc, square) + 0.2 if balances else empty == disc == square == 0
    solo.predict(run, root / "val", "answers.csv")
    with open("answers.csv") as file:
        rows = list(csv.DictReader(file))
    true = [float(row[f"p_{Path(row['path']).parent.name}"]) for row in rows]
    assert -np.log(true).mean() == pytest.approx(summary(run)["val_loss"], rel=0.01)


def test_runs_that_held_images_out_are_compared_on_those(shapes):
    images = shapes["detection"] / "train"
    data = {"val_path": None, "val_fraction": 0.25}
    cfg = config(shapes, "detection", data=data, max_steps=1)
    runs = [solo.finetune(cfg | {"seed": seed}) for seed in (0, 1)]
    evaluation = solo.evaluate(runs, val=images)
    assert evaluation.val_images == summary(runs[0])["val_images"] == 6
    assert evaluation.results[0].scores[evaluation.metric].value == pytest.approx(
        summary(runs[0])["val_map"], abs=1e-3
    )
    assert summary(runs[0])["verdict"].startswith("It finds hardly any objects")
