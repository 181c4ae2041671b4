"""Pictures of red squares and green discs with every kind of target, and tiny fine-tuning runs."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

from solo.config.merge import merge
from tests.support import BACKBONES

NAMES = ["square", "disc"]
TASKS = ["classes", "multilabel", "regression", "segmentation", "detection"]
_COLOURS = [(220, 40, 40), (40, 200, 60)]


def scene(seed, height=40, width=48, most=2):
    """(pixels, mask, boxes). The mask has 0, 1 + an object's class, and 255 in one corner. A box is
    (name, xmin, ymin, xmax, ymax). Every seventh scene is empty."""
    random = np.random.default_rng(seed)
    pixels = random.integers(60, 110, (height, width, 3))
    mask = np.zeros((height, width), np.uint8)
    ys, xs = np.mgrid[:height, :width] + 0.5
    boxes = []
    for _ in range(0 if seed % 7 == 6 else random.integers(1, most + 1)):
        kind, side = int(random.integers(2)), int(random.integers(12, 19))
        top, left = (int(random.integers(length - side + 1)) for length in (height, width))
        if mask[top : top + side, left : left + side].any():
            continue
        offsets = np.abs([ys - top - side / 2, xs - left - side / 2])
        inside = (np.hypot(*offsets) if kind else offsets.max(0)) < side / 2
        pixels[inside], mask[inside] = _COLOURS[kind], 1 + kind
        boxes.append((NAMES[kind], left, top, left + side, top + side))
    mask[: 1 + seed % 5, :4] = 255
    return pixels.astype(np.uint8), mask, boxes


def write_shapes(root, task, train=24, val=7):
    """`root/train` and `root/val`, each a collection with the targets of `task`."""
    for split, seeds in (("train", range(train)), ("val", range(1000, 1000 + val))):
        folder = Path(root, split)
        rows = []
        for seed in seeds:
            pixels, mask, boxes = scene(seed)
            names = [box[0] for box in boxes]
            place = {"classes": (names or ["empty"])[0]}.get(task, "images")
            path = folder / place / f"{seed:04}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)
            if task == "segmentation":
                (folder / "masks").mkdir(exist_ok=True)
                Image.fromarray(mask).save(folder / "masks" / path.name)
            elif task == "detection":
                _write_voc(
                    folder / "Annotations" / f"{path.stem}.xml", path.name, mask.shape, boxes
                )
            elif task == "multilabel":
                rows.append([f"images/{path.name}", *(int(name in names) for name in NAMES)])
            elif task == "regression":
                rows.append([f"images/{path.name}", 100.5 + np.isin(mask, [1, 2]).sum()])
        if rows:
            with (folder / "metadata.csv").open("w", newline="") as file:
                header = NAMES if task == "multilabel" else ["target"]
                csv.writer(file).writerows([["file_name", *header], *rows])
    return Path(root)


def _write_voc(path, image, shape, boxes):
    objects = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{left}</xmin><ymin>{top}</ymin>"
        f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
        for name, left, top, right, bottom in boxes
    )
    size = f"<size><width>{shape[1]}</width><height>{shape[0]}</height></size>"
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"<annotation><filename>{image}</filename>{size}{objects}</annotation>")


def tiny_finetuning(root, backbone="cnn", /, **changes):
    """Four steps of 8 images across an epoch's end, from random weights, in float64 and with plain
    SGD. `root` is what `write_shapes` gave."""
    config = {
        "imports": ["tests.extensions"],
        "backbone": BACKBONES[backbone],
        "data": {
            "train_path": str(root / "train"),
            "val_path": str(root / "val"),
            "num_workers": 0,
        },
        "augmentations": [
            {
                "crop_size": 32,
                "rrc": {"crop_min_scale": "auto"},
                "color_jitter": {"prob": 0.5},
                "horizontal_flip": {"prob": 0.5},
            }
        ],
        "optimizer": {"name": "sgd", "lr": 0.3, "global_batch_size": 8, "weight_decay": 1e-3},
        "max_steps": 4,
        "log_every_n_steps": 1,
        "precision": "64-true",
        "accelerator": "cpu",
        "enable_progress_bar": False,
        "report": {"enabled": False},
    }
    return merge(config, changes)


def learning(root, **changes):
    """A run that is long enough to find the shapes."""
    optimizer = {"name": "adamw", "lr": 0.15, "weight_decay": 0}
    config = tiny_finetuning(root, optimizer=optimizer, max_steps=80, precision="32-true")
    return merge(config | {"log_every_n_steps": 20}, changes)
