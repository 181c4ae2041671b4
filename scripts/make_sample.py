"""Rebuild the `sample` data set from Debian's dataset-fashion-mnist package."""

import argparse
import gzip
import lzma
from pathlib import Path

import numpy as np

SPLITS = {"train": ("train", 600), "val": ("t10k", 100)}  # the source, and images of each class


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "solo/data/sample")
    args = parser.parse_args()
    for split, (stem, count) in SPLITS.items():
        pixels = gzip.decompress((args.source / f"{stem}-images-idx3-ubyte.gz").read_bytes())
        classes = gzip.decompress((args.source / f"{stem}-labels-idx1-ubyte.gz").read_bytes())
        images = np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 28, 28)
        labels = np.frombuffer(classes, np.uint8, offset=8)
        # Class by class, so the position gives the label.
        chosen = np.stack([images[labels == label][:count] for label in range(10)])
        with lzma.open(args.out / f"{split}.npy.xz", "wb") as file:
            np.save(file, chosen)


if __name__ == "__main__":
    main()
