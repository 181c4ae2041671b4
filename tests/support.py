"""Tiny experiments, and ways to run and compare them."""

import csv
import functools
import os
import subprocess
import sys
import time
from pathlib import Path

import filelock
import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_map

import solo
from solo import distributed, rng
from solo.api import method_class, method_names
from solo.backbones import BackboneSpec, build_backbone
from solo.backbones.spec import Stored
from solo.backbones.store import save_backbone
from solo.batch import Batch, Geometry
from solo.checkpoints import read_checkpoint
from solo.config.blocks.views import as_shape
from solo.config.convert import keys_of
from solo.config.merge import merge
from solo.train.launch.layout import Layout
from solo.train.launch.processes import run_ranks

ROOT = Path(__file__).parents[1]
ALL_METHODS = method_names()
BACKBONES = {
    "cnn": {"name": "tiny_cnn"},
    "vit": {
        "name": "vit_tiny",
        "kwargs": {"patch_size": 4, "embed_dim": 12, "depth": 2, "drop_path_rate": 0.3},
    },
}
# Sizes that make a method tiny, and settings that bring its later stages into six steps.
SMALL = {
    "queue_size": 80,
    "whitening_size": 16,
    "decoder_depth": 1,
    "decoder_num_heads": 2,
    "predictor_depth": 1,
    "predictor_num_heads": 2,
    "num_slices": 8,
    "epoch_queue_starts": 0.5,
}
SMALL_FOR = {
    "deepclusterv2": {"num_prototypes": [5, 3]},
    "dinov3": {"gram_start": 0.3, "gram_every": 2, "gram_scale": 2, "weight_norm": False},
    "mmcr": {"lamb": 0.1},
    "dcl": {"sigma": 0.5},
    "smog": {"regroup_every": 2},
    "vicregl": {"num_matches": [3, 2]},
    "pixio": {"mask_block": 2},
    "dinov2": {"gram_weight": 1.0, "gram_start": 0.3, "gram_every": 2},
    # So rare that some ranks have no hidden patch in some steps.
    "ibot": {"mask_probability": 0.05},
    "wmse": {"proj_output_dim": 4},
    "vibcreg": {"proj_output_dim": 128},
}


def backbones_of(method):
    return ["vit"] if method_class(method).needs.vit else list(BACKBONES)


# `make test` tries three methods in every way, and four of other kinds on one backbone. Every
# method has its own tests and its stored curve there too. `make test-all` tries all in every way.
WIDE = bool(os.environ.get("SOLO_TEST_ALL"))
THOROUGH = ALL_METHODS if WIDE else ["byol", "dino", "simclr"]
TRIED = sorted({*THOROUGH, "dinov2", "mae", "mocov2plus", "swav"})
CASES = [(m, b) for m in TRIED for b in backbones_of(m)[: 2 if m in THOROUGH else 1]]


def make_folders(root, train=130, val=11, classes=("ant", "bee", "cat"), size=(20, 24)):
    random = np.random.default_rng(0)
    for split, count in (("train", train), ("val", val)):
        for i in range(count):
            label = i % len(classes)
            coarse = random.integers(0, 180, (4, 4, 3)) + 70 * (np.arange(3) == label % 3)
            image = Image.fromarray(coarse.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)
            (root / split / classes[label]).mkdir(parents=True, exist_ok=True)
            image.save(root / split / classes[label] / f"{i:03}.png")
    return root


def photo(height, width, seed=0):
    """Smooth shapes with fine grain, as uint8 H×W×3."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 256, (6, 7, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
    return (smooth + random.normal(0, 8, smooth.shape)).clip(0, 255).astype(np.uint8)


def saved_backbone(folder, name, size=16, channels=3, stem="standard", **kwargs):
    """A MODEL with random weights, and BatchNorm statistics that are not the initial ones."""
    spec = BackboneSpec(name, kwargs, stem, size, 1.0, [0.4] * channels, [0.3] * channels)
    with rng.seeded(name), torch.no_grad():
        net = build_backbone(spec)
        net(torch.randn(4, channels, size, size))
    save_backbone(Path(folder), Stored(spec, net.state_dict()))
    return str(folder)


@functools.cache
def frozen_teacher():
    """At one path in all processes of a test run, since it is part of the experiment."""
    folder = Path(os.environ["SOLO_TEST_SCRATCH"], "teacher")
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / "config.json").exists():
            saved_backbone(folder, "vit_tiny", 24, patch_size=8, embed_dim=6, depth=1)
    return str(folder)


def tiny(images, method="simclr", backbone=None, /, **changes):
    """Six steps of 32 images across an epoch's end, in float64 and with plain SGD, which does not
    hide a gradient of the wrong size."""
    keys = keys_of(method_class(method).Config)
    options = {key: 16 for key in keys if key.endswith(("_dim", "num_prototypes"))}
    options |= {key: value for key, value in SMALL.items() if key in keys} | SMALL_FOR.get(
        method, {}
    )
    if method_class(method).needs.frozen_teacher:
        options["teacher"] = frozen_teacher()
    backbone = backbone or backbones_of(method)[0]
    view = {
        "color_jitter": {"prob": 0.8},
        "grayscale": {"prob": 0.2},
        "gaussian_blur": {"prob": 0.5},
        "solarization": {"prob": 0.2},
        "horizontal_flip": {"prob": 0.5},
    }
    views = [{**view, "crop_size": 16, "num_crops": 2}]
    if method_class(method).defaults.get("augmentations") == "multicrop":
        views.append({**view, "crop_size": 8, "num_crops": 2})
    data = {"num_classes": 3}
    if images:
        data = {"train_path": str(images / "train"), "val_path": str(images / "val")}
    rate = 0.02 if backbone == "vit" else 0.2  # faster, so small a ViT turns rounding into chaos
    config = {
        "method": method,
        "imports": ["tests.extensions"],
        "method_kwargs": options,
        "backbone": BACKBONES[backbone],
        "data": {**data, "num_workers": 0},
        "augmentations": views,
        "optimizer": {"name": "sgd", "lr": rate, "global_batch_size": 32, "weight_decay": 1e-3},
        "max_steps": 6,
        "log_every_n_steps": 1,
        "precision": "64-true",
        "accelerator": "cpu",
        "enable_progress_bar": False,
        "report": {"enabled": False},
        "rank_eval": {"enabled": False},
    }
    return merge(config, changes)


def random_batch(cfg, size=32, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    shapes = [as_shape(view.crop_size) for view in cfg.augmentations for _ in range(view.num_crops)]
    views = [torch.randn(size, 3, *shape, generator=generator).to(dtype) for shape in shapes]
    return Batch(torch.arange(size), views, torch.arange(size) % 3, Geometry.of_whole_images(views))


def moved(batch, device):
    return tree_map(lambda tensor: tensor.to(device), batch)


def build(method="simclr", backbone=None, /, **changes):
    cfg = solo.load_config(tiny(None, method, backbone, **changes))
    return solo.methods.METHODS[method](cfg)


def take_step(model, optimizer, batch):
    loss = model.training_step(batch)
    loss.backward()
    model.before_step()
    optimizer.step()
    model.after_step()
    optimizer.zero_grad()
    return loss.item()


def checkpoint(folder):
    return read_checkpoint(Path(folder) / "last.ckpt")


def rows(folder):
    """metrics.csv without the timings, which are never the same twice."""
    with (Path(folder) / "metrics.csv").open() as file:
        table = list(csv.DictReader(file))
    return [
        {k: float(v) for k, v in row.items() if v and k not in ("images_per_second", "data_wait")}
        for row in table
    ]


def assert_same_run(ours, theirs, tolerance=1e-9):
    """Weights, teacher, buffers, optimizer state and every logged number."""
    a, b = checkpoint(ours), checkpoint(theirs)
    close = functools.partial(torch.testing.assert_close, atol=tolerance, rtol=tolerance)
    assert a["global_step"] == b["global_step"]
    close(a["state_dict"], b["state_dict"])
    close(a["optimizer_states"][0]["state"], b["optimizer_states"][0]["state"])
    close(rows(ours), rows(theirs), equal_nan=True)  # the grad_norm of a step that float16 skips


def _in_group(work, layout):
    with distributed.process_group(layout.rank, layout.world_size, torch.device("cpu"), 120):
        return work()


def on_ranks(count, work, *args):
    """`work(*args)` in `count` real processes that form one group. Returns rank 0's result."""
    job = functools.partial(_in_group, functools.partial(work, *args))
    return run_ranks(job, Layout((), count, count))


def pretrain_all(configs):
    """Many runs in one process group, since starting one costs seconds."""
    return {name: solo.pretrain(config) for name, config in configs.items()}


def start(*words, program=("-m", "solo"), env=None, **options):
    """The command in a process group of its own."""
    env = {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, *map(str, (*program, *words))]
    return subprocess.Popen(command, env=env, start_new_session=True, **pipes, **options)


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=600)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, 9)
    assert process.returncode == status, out + err
    return out, err


def wait_for(condition, process=None, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.02)


def members(session):
    """The live processes of a session that `start` made."""
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, _, owner = stat.read_text().rpartition(")")[2].split()[:4]
        except OSError:
            continue
        if int(owner) == session and state != "Z":
            found.append(int(stat.parent.name))
    return found
