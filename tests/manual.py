"""Following a page of the manual as a reader does, with tiny data and a tiny model."""

import glob
import re
import runpy
import shlex
import shutil
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest
from PIL import Image

import solo
from scripts.manual.blocks import split
from solo.cli import main
from tests.data.scenes import film
from tests.shapes import write_shapes
from tests.support import ROOT, photo, saved_backbone, tiny

SHORT = ["max_steps=1", "optimizer.global_batch_size=8", "report.enabled=false"]
SHORT.append("precision=32-true")  # many CPUs are very slow in bfloat16
TRAINS = ("pretrain", "linear", "finetune", "sweep", "main_pretrain.py", "main_linear.py")


def blocks(page):
    """Each block's language and code."""
    found = split((ROOT / page).read_text())
    return [(block.language, block.text) for block in found if block.language != "markdown"]


def commands(code):
    """Each line's words, as a shell would pass them."""
    for line in code.replace("\\\n", " ").splitlines():
        if words := shlex.split(line, comments=True):
            yield [match for word in words for match in ("*" in word and glob.glob(word)) or [word]]


def run(words, overrides):
    """Run a command of solo's. One that installs or tests is checked instead."""
    if words[1] in TRAINS and "--dry-run" not in words:
        words = words + overrides
    match words:
        case ["solo", *arguments]:
            assert main(arguments) == 0, words
        case ["python", script, *_]:
            with mock.patch.object(sys, "argv", words[1:]), pytest.raises(SystemExit) as end:
                runpy.run_path(str(ROOT / script), run_name="__main__")
            assert end.value.code == 0, words
        case ["make", target]:
            recipe = re.search(rf"^{target}:.*\n\t(.*)", (ROOT / "Makefile").read_text(), re.M)[1]
            if recipe.startswith("$(BIN)/solo "):
                run(shlex.split(recipe.removeprefix("$(BIN)/")), overrides)
        case ["pip", "install", wanted]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            assert set(re.findall(r"\w+", wanted)) <= set(project["optional-dependencies"])
        case _:
            assert words == ["source", ".venv/bin/activate"]


def follow(page, replaced=None, overrides=SHORT, programs=True):
    """Save the blocks that the page names, and run the others. Returns the last program's names.

    Args:
        page: its path in the repository.
        replaced: texts of the page, each with what stands in for it.
        overrides: added to each command that trains.
        programs: whether Python blocks run. In a guide they build on each other, and elsewhere
            each is a script of its own.
    """
    text = (ROOT / page).read_text()
    for old, new in (replaced or {}).items():
        assert old in text, old
        text = text.replace(old, new)
    steps = split(text)
    for block in steps:  # first, since a guide opens with its command
        if block.file:
            Path(block.file).write_text(block.text)
    is_guide = re.match(r"# .*\n\n```", text)
    scope = {}
    for block in steps:
        if block.language == "python" and programs and not block.file:
            exec(block.text, scope := scope if is_guide else {})
        for words in commands(block.text) if block.language == "bash" else ():
            run(words, overrides)
    return scope


def tiny_hub(monkeypatch, cnn=False):
    """Make MODEL, and serve it for every name on the Hub."""
    if cnn:
        saved_backbone("MODEL", "small_cnn", 32)
    else:
        saved_backbone("MODEL", "vit_tiny", 28, patch_size=14, embed_dim=12, depth=4)
    monkeypatch.setattr("solo.backbones.hub.download", lambda _: Path("MODEL"))


def _pictures(pattern, count=16, width=32, first=0):
    Path(pattern).parent.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        pixels = photo(32, width, first + number)
        if pattern.endswith(".tif"):
            pixels = pixels[..., 0].astype("float32") * 4 - 500
        Image.fromarray(pixels).save(pattern.format(number))


def _table(name, header, row):
    Path(name).write_text("\n".join([header, *map(row, range(16))]) + "\n")


def _parts():
    _pictures("parts/train/good/{}.png", 40)
    _pictures("parts/test/good/{}.png", 6, first=100)
    _pictures("parts/test/scratch/{}.png", 6, first=200)


def _own_networks(page):
    [code] = [code for _, code in blocks(page) if "def make_encoder" in code]
    Path("my_nets.py").write_text(code.partition("\nnet = ")[0])


def make_stand_ins(page, images, request):
    """Make what the page's blocks take for granted. Returns the texts to replace in them."""
    code = "".join(code for language, code in blocks(page) if language in ("bash", "python"))
    shutil.copytree(images, "images")
    _pictures("photos/{}.jpg")
    tuning = ["backbone.weights=MODEL", "data.train_path=images/train", "data.val_path=images/val"]
    makers = {
        "RUN": lambda: solo.pretrain(tiny(images, run_dir="RUN", max_steps=1)),
        "OTHER_RUN": lambda: solo.pretrain(tiny(images, run_dir="OTHER_RUN", max_steps=2)),
        "PREDICTOR": lambda: solo.finetune(None, [*tuning, *SHORT, "run_dir=PREDICTOR"]),
        "scenes": lambda: write_shapes("scenes", "segmentation"),
        "cells": lambda: write_shapes("cells", "detection"),
        "parts": _parts,
        "before": lambda: _pictures("before/{}.png"),
        "after": lambda: _pictures("after/{}.png"),
        "strips": lambda: _pictures("strips/{}.png", width=128),
        "scans": lambda: _pictures("scans/{}.tif"),
        "videos": lambda: film("videos/a.mp4", frames=10),
        "frames.csv": lambda: _table(
            "frames.csv", "path,video", lambda n: f"photos/{n}.jpg,{n // 4}"
        ),
        "labels.csv": lambda: _table(
            "labels.csv", "path,label", lambda n: f"{n}.jpg,{'ab'[n % 2]}"
        ),
        "my_nets.py": lambda: _own_networks(page),
    }
    for name, make in makers.items():
        if re.search(rf"\b{name}\b", code):
            make()
    if "s3://" not in code:
        return {}
    bucket = request.getfixturevalue("bucket")
    bucket.put_folder("photos", "images")
    bucket.put_folder(solo.pack("photos", "shards", shard_size=8), "shards")
    return dict.fromkeys(re.findall(r"s3://[\w-]+", code), str(bucket))
