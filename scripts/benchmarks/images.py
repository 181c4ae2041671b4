"""Images to measure on."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

from solo.data.sources.locate import open_images


def synthetic(folder: Path, count: int, size: tuple[int, int]) -> str:
    folder.mkdir()
    random = np.random.default_rng(0)
    for i in range(count):
        smooth = Image.fromarray(random.integers(0, 256, (9, 9, 3), np.uint8)).resize(size)
        pixels = (np.asarray(smooth) + random.normal(0, 10, (*size[::-1], 3))).clip(0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{i}.jpg", quality=92)
    return str(folder)


def some_files(folder: str, count: int) -> list[str]:
    source = open_images(folder, "--images")
    return [source.name(i) for i in np.linspace(0, len(source) - 1, count).astype(int)]


def class_folders(root: Path, files: list[str], count: int) -> Path:
    """`count` links to `files`, in ten classes."""
    if not root.exists():
        for label in range(10):
            (root / str(label)).mkdir(parents=True)
        for i in range(count):
            os.symlink(files[i % len(files)], f"{root}/{i % 10}/{i}.jpg")
    return root
