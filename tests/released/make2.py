"""Made files2/. It runs with the code of commit 09f81d7 only: see README.md."""

import csv
import os
import shutil
import subprocess
from pathlib import Path

import commands2 as commands
import numpy as np
import safetensors.numpy
import timm
import torch
import torch.nn.functional as F
from make import HERE, make_unfinished, run
from PIL import Image
from timm.models._hub import save_for_hf

import solo

COMMIT = "09f81d7"
SIZE = (28, 16)  # width and height, so that the centre is not the whole


def check_the_code():
    def git(*words):
        return subprocess.check_output(["git", *words], cwd=Path(solo.__file__).parent, text=True)

    assert git("rev-parse", "HEAD").startswith(COMMIT), solo.__file__
    assert not git("status", "--porcelain", "..")
    print(f"Using {solo.__file__}")


def save(image, *parts):
    path = Path(*parts)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return path


def picture(random, label):
    coarse = random.integers(0, 180, (3, 5, 3)) + 70 * (np.arange(3) == label)
    return Image.fromarray(coarse.astype(np.uint8)).resize(SIZE, Image.Resampling.BICUBIC)


def make_table(random):
    """Uneven classes, in three splits. Each patient has three images, of several classes."""
    rows = [["path", "label", "patient", "split"]]
    for number, split in enumerate(["train"] * 36 + ["val"] * 9 + ["test"] * 3):
        label = (0, 1, 0, 2)[number % 4]
        name = ("ant", "bee", "cat")[label]
        path = save(picture(random, label), "images", split, name, f"{number:02}.png")
        rows.append([path, name, f"p{number // 3}", split])
    with open("table.csv", "w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def make_scans(random):
    """12 bits in 16-bit files."""
    for number in range(32):
        pixels = np.asarray(picture(random, 0).convert("L"), np.uint16) * 16
        save(Image.fromarray(pixels), "scans", f"{number:02}.png")


def make_scenes(random):
    """Masks in which 255 is one of three classes."""
    for number, split in enumerate(["train"] * 8 + ["val"] * 3):
        cells = random.integers(0, 3, (2, 4))
        classes = cells.repeat(8, 0).repeat(7, 1)
        pixels = 150 * np.eye(3)[classes] + random.integers(0, 4, (*classes.shape, 3)) * 20
        mask = np.array([0, 7, 255])[classes]
        for kind, array in (("images", pixels), ("masks", mask)):
            save(Image.fromarray(array.astype(np.uint8)), "scenes", split, kind, f"{number:02}.png")


def make_weights():
    """A network with BatchNorm, as timm publishes it."""
    torch.manual_seed(0)
    arguments = {"channels": [4, 4, 6, 6], "layers": [1, 1, 1, 1]}
    net = timm.create_model("resnet18", num_classes=0, zero_init_last=False, **arguments)
    with torch.no_grad():
        for layer in net.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.bias.fill_(1)  # or else ReLU silences most of so few channels
        for _ in range(40):
            net(F.interpolate(torch.randn(8, 1, 3, 3), 16, mode="bicubic").expand(-1, 3, -1, -1))
    save_for_hf(net, "weights", model_args=arguments, safe_serialization=True)


def make_features():
    features = {}
    for model, images in commands.MODELS.items():
        [folder] = Path(model).iterdir() if model in commands.UNFINISHED else [model]
        run(["embed", str(folder), images, "--out=features.npz", *commands.ON_A_CPU])
        features[model] = np.load("features.npz")["embeddings"]
    os.remove("features.npz")
    safetensors.numpy.save_file(features, "expected/features.safetensors")


def make_files():
    Path(commands.HOME, "expected").mkdir(parents=True)
    os.chdir(commands.HOME)
    random = np.random.default_rng(0)
    make_table(random)
    make_scans(random)
    make_scenes(random)
    make_weights()
    run(commands.FINISHED)
    for name, words in commands.UNFINISHED.items():
        make_unfinished(name, words)
    for words in (*commands.PREDICTORS.values(), *commands.EXPORTS.values(), commands.PACK):
        run(words)
    for predictor in commands.PREDICTORS:
        name = Path(predictor).parts[0]
        images, out = "images/val", f"expected/{name}.csv"
        if name == "masks":
            images, out = "scenes/val/images", "expected/masks"
        run(["predict", predictor, images, f"--out={out}", *commands.ON_A_CPU])
    for name, words in commands.EMBEDDINGS.items():
        run(["embed", *words, f"--out={name}", *commands.ON_A_CPU])
    make_features()
    unneeded = shutil.ignore_patterns(".lock", "previous.ckpt", "*.log", "report.html")
    shutil.rmtree(HERE / "files2", ignore_errors=True)
    shutil.copytree(commands.HOME, HERE / "files2", ignore=unneeded)
    shutil.rmtree(commands.HOME)


if __name__ == "__main__":
    check_the_code()
    make_files()
