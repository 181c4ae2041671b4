"""Shuffled labels never score above chance, through any chain of commands.

The images carry no sign of their class. But patients' images look alike and share a label, some
files are copies, and both cross the splits. So whatever leaks scores near 100%.
"""

import csv
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import solo
from tests.support import saved_backbone, tiny

CLASSES = 4
PATIENTS = 72
HIGHEST = 50  # percent. Chance is 25, give or take 8 on the 30 or so patients that are scored.
KNN = ["knn_eval.enabled=true", "knn_eval.k=1", "check_val_every_n_epoch=100"]

LISTS = ("table", "curate", "pack", "curate, pack")
MODELS = (
    "untrained",
    "simclr",
    "supcon",
    "supcon on all",
    "supcon on all, simclr on all",
    "tuned on all",
)
SCORES = ("evaluate", "knn", "linear", "linear with val_fraction", "pretrain")
CHAINS = list(itertools.product(LISTS, MODELS, SCORES))
USUAL = [
    ("table", "untrained", "knn"),
    ("curate", "supcon", "evaluate"),
    ("pack", "untrained", "linear with val_fraction"),
    ("curate, pack", "supcon on all, simclr on all", "linear"),
]
SOME = [CHAINS[n] for n in np.random.default_rng(0).permutation(len(CHAINS))[:24]]


def leaky_table(seed):
    """A third of the patients each: in train, in both splits, and in val with a copy in train."""
    random = np.random.default_rng(seed)
    labels = random.permutation(PATIENTS) % CLASSES
    rows = []
    Path("images").mkdir()
    for patient, label in enumerate(labels):
        look = random.integers(0, 200, (4, 4, 3))
        splits = [("train", "train"), ("train", "val"), ("val", "val")][patient % 3]
        for number, split in enumerate(splits):
            path = f"images/{patient}-{number}.png"
            pixels = (look + random.integers(0, 56, look.shape)).astype(np.uint8)
            Image.fromarray(pixels).resize((24, 24), Image.Resampling.NEAREST).save(path)
            rows.append([path, f"c{label}", f"p{patient}", split])
        if splits == ("val", "val"):
            for number in range(2):
                copy = shutil.copy(
                    f"images/{patient}-{number}.png", f"images/{patient}-{number}b.png"
                )
                rows.append([copy, f"c{label}", f"other{patient}-{number}", "train"])
    with open("all.csv", "w", newline="") as file:
        csv.writer(file).writerows([["path", "label", "patient", "split"], *rows])
    return "all.csv", {"label_column": "label", "group_column": "patient"}


def config(method, images, reading, **data):
    data = {"train_path": str(images), "num_classes": None, **reading, **data}
    return tiny(None, method, data=data, max_steps=4, optimizer={"global_batch_size": 16})


def linear(model, images, reading, *overrides, **data):
    cfg = {key: config("simclr", images, reading, **data)[key] for key in ("data", "report")}
    cfg |= {"pretrained_feature_extractor": str(model), "optimizer": {"global_batch_size": 16}}
    return solo.linear(cfg | {"enable_progress_bar": False, "accelerator": "cpu"}, overrides)


def trained(steps, model, images, reading):
    for step in steps.split(", "):
        data = {"split": "all"} if step.endswith("on all") else {}
        if step.startswith("tuned"):
            data["val_fraction"] = 0.1
            model = linear(model, images, reading, "finetune=true", "max_steps=2", **data)
        elif step != "untrained":
            cfg = config(step.split()[0], images, reading, **data)
            model = solo.pretrain(cfg | {"backbone": {"weights": str(model)}})
    return model


def scores(command, model, images, reading):
    if command == "evaluate":
        found = solo.evaluate(model, images, images, shots="all", workers=0, **reading)
        return [found.score(name).value for name in found.models]
    if command == "knn":
        return [solo.knn(model, images, images, k=1, workers=0, **reading)["acc1"]]
    if command == "pretrain":
        cfg = config("simclr", images, reading) | {"backbone": {"weights": str(model)}}
        run = solo.pretrain(cfg, KNN)
    else:
        data = {"val_fraction": 0.5, "split": "all"} if "val_fraction" in command else {}
        run = linear(model, images, reading, "precompute=true", "max_epochs=4", *KNN, **data)
    summary = json.loads((run / "summary.json").read_text())
    return [summary[name] for name in ("val_acc1", "val_knn_acc1") if name in summary]


@pytest.mark.slow
@pytest.mark.parametrize(
    "chain",
    [*USUAL, *(pytest.param(c, marks=pytest.mark.matrix) for c in SOME if c not in USUAL)],
    ids=" > ".join,
)
def test_shuffled_labels_score_at_chance_or_are_refused(chain):
    listing, training, command = chain
    images, reading = leaky_table(seed=CHAINS.index(chain))
    model = saved_backbone("model", "small_cnn")
    if "curate" in listing:
        solo.curate(model, images, "curated", pick=4, workers=0, **reading)
        images = "curated/keep.csv"
    if "pack" in listing:
        images, reading = solo.pack(images, "pack", size=16, workers=1, **reading), {}
    model = trained(training, model, images, reading)
    try:
        found = scores(command, model, images, reading)
    except solo.DataError as error:
        assert "has learned from the labels" in str(error)
        assert "on all" in training or (training == "supcon" and "val_fraction" in command)
    else:
        assert "on all" not in training  # such a model has seen nearly every label
        assert found and max(found) < HIGHEST
