"""What the search for copies adds to listing a folder of images, in CPU seconds and in memory.

    python scripts/measure_leak_check.py SCRATCH --files 1000000

It fills SCRATCH with sparse files whose lengths are spread as those of ImageNet's JPEGs are, and
gives one in 25 to validation. The files are in the page cache, so no time goes to a disk.
"""

import argparse
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np

from solo.data.guard import Guard
from solo.data.sources import identity
from solo.data.sources.locate import open_images

T = TypeVar("T")
FILES_IN_A_CLASS = 1000
COPIES = 10


def make_files(root: Path, count: int) -> None:
    lengths = np.random.default_rng(0).lognormal(np.log(110_000), 0.6, count).astype(int) + 100
    numbered = [("train" if n % 25 else "val", n) for n in range(count)]
    for split, number in [*numbered, *(("train", 25 * n) for n in range(COPIES))]:
        folder = root / split / f"class{number // FILES_IN_A_CLASS}"
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / f"{number}.jpg", "wb") as file:
            file.truncate(lengths[number])
            file.seek(lengths[number] // 2)
            file.write(str(number).encode())


def timed(work: Callable[[], T]) -> tuple[T, float, float]:
    """Its result, its CPU seconds, and the process's peak memory after it in MB."""
    start = time.process_time()
    result = work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    return result, time.process_time() - start, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--files", type=int, default=1_000_000)
    args = parser.parse_args()
    root = args.scratch / str(args.files)
    if not root.exists():
        make_files(root, args.files)
    (train, val), listing, peak = timed(
        lambda: [open_images(root / split, split) for split in ("train", "val")]
    )
    print(f"Listing {args.files:,} files: {listing:.2f} s, peak {peak:.0f} MB")
    kept, seconds, peak = timed(lambda: Guard().separated(train, val))
    assert len(train) - len(kept) == COPIES
    print(f"With val_path: {seconds:.2f} s, {seconds / listing:.0%} of that, peak {peak:.0f} MB")
    _, seconds, peak = timed(lambda: identity.units(train))
    print(
        f"With val_fraction: {seconds:.2f} s, {seconds / listing:.0%} of that, peak {peak:.0f} MB"
    )


if __name__ == "__main__":
    main()
