"""Whether peak memory follows the manual's figures, at a size and at ten times it. Linux only.

    python scripts/measure_memory.py validation   # kNN validation of a ViT with 257 tokens
    python scripts/measure_memory.py curate       # look-alikes, so that many pairs are compared

Each size runs in a process of its own, on generated images. The figure is the growth of that
process's peak for each further image. The exit status is 1 if it is above the manual's.
"""

import argparse
import contextlib
import io
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

import solo
import solo.curation
import solo.train
from solo.backbones import BackboneSpec, build_backbone
from solo.backbones.spec import Stored
from solo.backbones.store import save_backbone

SIDE = 32
WIDTH = 48  # of the ViT's features


def make_images(folder: Path, count: int) -> Path:
    """In two classes. Every three share their coarse shapes, and each has a grain of its own."""
    random = np.random.default_rng(0)
    for number in range(count):
        if number % 3 == 0:
            shapes = Image.fromarray(random.integers(40, 216, (5, 5, 3), np.uint8))
            smooth = np.asarray(shapes.resize((SIDE, SIDE)))
        pixels = (smooth + random.normal(0, 25, smooth.shape)).clip(0, 255).astype(np.uint8)
        path = folder / "ab"[number % 2] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return folder


def validation(images: Path) -> None:
    vit = {"patch_size": 2, "embed_dim": WIDTH, "depth": 1}
    config = {
        "backbone": {"name": "vit_tiny", "kwargs": vit},
        "method_kwargs": {"proj_hidden_dim": 64, "proj_output_dim": 16},
        "data": {"train_path": str(images), "val_fraction": 0.1, "num_workers": 0},
        "optimizer": {"global_batch_size": 16},
        "knn_eval": {"enabled": True},
        "max_steps": 1,
        "accelerator": "cpu",
        "enable_progress_bar": False,
        "report": {"enabled": False},
        "run_dir": str(images.with_suffix(".run")),
    }
    solo.pretrain(config)


def curate(images: Path) -> None:
    spec = BackboneSpec("small_cnn", {}, "standard", 16, 1.0, [0.5] * 3, [0.25] * 3)
    model = images.with_suffix(".model")
    torch.manual_seed(0)
    save_backbone(model, Stored(spec, build_backbone(spec).state_dict()))
    solo.curate(model, images, images.with_suffix(".out"), device="cpu", workers=0)


class Section(NamedTuple):
    work: Callable[[Path], None]
    images: int  # the usual number
    bytes_each: int  # what the manual states for each image
    fixed: int  # the most that blocks of a bounded size add while they grow to it


SECTIONS = {
    "validation": Section(validation, 400, 3 * SIDE**2 + 4 * WIDTH, 50_000_000),
    "curate": Section(curate, 1_000, 4_000, 200_000_000),
}


def measured(name: str, images: Path) -> tuple[int, float]:
    """This process's peak in bytes, and its CPU seconds."""
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        SECTIONS[name].work(images)
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return 1024 * int(peak), time.process_time() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("section", choices=SECTIONS)
    parser.add_argument("--count", type=int, help="the smaller number of images")
    args = parser.parse_args()
    section = SECTIONS[args.section]
    count = args.count or section.images
    peaks = []
    with tempfile.TemporaryDirectory(prefix="solo-measure-") as scratch:
        for size in (count, 10 * count):
            images = make_images(Path(scratch, str(size)), size)
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                peak, seconds = pool.submit(measured, args.section, images).result()
            peaks.append(peak)
            print(f"{size:,} images: a peak of {peak / 1e6:,.0f} MB, {seconds:.0f} s", flush=True)
    growth = peaks[1] - peaks[0]
    allowed = 9 * count * section.bytes_each + section.fixed
    print(
        f"Growth: {growth / 1e6:,.0f} MB, or {growth / count / 9e3:.1f} kB for each image. The "
        f"manual's figures allow {allowed / 1e6:,.0f} MB."
    )
    return int(growth > allowed)


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(main())
