"""solo's benchmarks. A row gives medians of interleaved repeats, and their ratios."""

import argparse
import platform
import sys
import tempfile
from pathlib import Path

import torch
from benchmarks import sections
from benchmarks.images import synthetic

from solo.machine import usable_cores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(sections.ALL)} (default: all)")
    parser.add_argument("--images", help="a folder of photographs (default: synthetic ones)")
    parser.add_argument("--small-images", help="a folder of 32 px images (default: synthetic ones)")
    parser.add_argument("--peer-python", help="a Python that has solo-learn, lightly or both")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", default="", help="the rows whose title holds this text")
    parser.add_argument("--no-compile", action="store_true", help="train without torch.compile")
    args = parser.parse_args()
    if unknown := set(args.sections) - sections.ALL.keys():
        parser.error(f"there is no section {unknown.pop()}")
    args.gpu = torch.cuda.is_available()
    device = torch.cuda.get_device_name() if args.gpu else "no GPU"
    print(f"{platform.machine()}, {usable_cores()} cores, {device}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory(prefix="solo-bench-") as scratch:
        args.scratch = Path(scratch)
        if not (args.images and args.small_images):
            print("Synthetic JPEGs stand in for real ones: give --images and --small-images.")
        args.images = args.images or synthetic(args.scratch / "large", 250, (500, 375))
        args.small_images = args.small_images or synthetic(args.scratch / "small", 2048, (32, 32))
        for name in args.sections or sections.ALL:
            print(f"\n{sections.ALL[name].__doc__}")
            sections.ALL[name](args)
            sys.stdout.flush()


if __name__ == "__main__":
    main()
