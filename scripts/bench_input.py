"""Milliseconds for each image's views on one core: solo beside Pillow and torchvision.

Both sides read the same files and deliver batches of normalised float32 views.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from baseline import view_maker
from PIL import Image
from torch.utils.data import default_collate

from solo import load_config
from solo.config import Config
from solo.config.auto import UNSEEN, fit_to_images
from solo.data.folders import FolderSource
from solo.data.loader import Pipeline
from solo.data.order import Job
from solo.data.sources import Source
from solo.data.workers import Augmented


def contenders(
    cfg: Config, source: Source, batches: list[np.ndarray]
) -> dict[str, Callable[[int], None]]:
    make_views = view_maker(cfg)
    pipeline = Pipeline.of(cfg, torch.device("cpu"), workers=0)

    def ours(epoch: int) -> None:
        jobs = [Job(epoch, batch) for batch in batches]
        for _ in pipeline.training(source, Augmented(cfg.augmentations, cfg.seed), jobs):
            pass

    def pillow(_: int) -> None:
        for batch in batches:
            default_collate([make_views(Image.open(source.name(i)).convert("RGB")) for i in batch])

    return {"solo": ours, "torchvision": pillow}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", help="a folder of photographs")
    parser.add_argument("--small-images", help="a folder of 32 px images")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    for recipe, folder, count, size in (
        ("imagenet/byol", args.images, 250, 50),
        ("cifar10/byol", args.small_images, 2048, 256),
    ):
        cfg, source = fit_to_images(load_config(recipe), UNSEEN), FolderSource(folder, "--images")
        indexes = np.linspace(0, len(source) - 1, count).astype(np.int64)
        runs = contenders(cfg, source, np.split(indexes, count // size))
        times: dict[str, list[float]] = {name: [] for name in runs}
        for repeat in range(args.repeats + 1):
            for name, run in runs.items():
                start = time.perf_counter()
                run(repeat)
                times[name].append((time.perf_counter() - start) / count * 1000)
        ours, theirs = (statistics.median(t[1:]) for t in times.values())
        print(f"{recipe}: solo {ours:.3f} ms, torchvision {theirs:.3f} ms, {theirs / ours:.1f}×")


if __name__ == "__main__":
    main()
