"""Figures on evaluation and curation for docs/reference/results.md, in CPU seconds of a thread."""

import argparse
import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import solo
from solo.curation import selection
from solo.data.inputs import all_images
from solo.data.sources.base import Source, Subset
from solo.data.sources.options import ReadOptions
from solo.eval.intervals import t_quantile
from solo.evaluation.probe import Examples, fit_probe
from solo.inference import embed
from solo.inference.features import Extractor

RESNET = "timm/resnet18.a1_in1k"


def options(args: argparse.Namespace) -> dict[str, Any]:
    return {"size": args.size, "precision": args.precision, "workers": 0, "device": "cpu"}


def sampled(folder: Path, count: int, listing: Path) -> Path:
    """A list of at most `count` images from a folder of classes."""
    paths = np.random.default_rng(0).permutation(sorted(map(str, folder.resolve().glob("*/*"))))
    rows = [f"{path},{Path(path).parent.name}\n" for path in paths[:count]]
    listing.write_text("path,label\n" + "".join(rows))
    return listing


def overhead(args: argparse.Namespace, scratch: Path) -> None:
    """All of `evaluate` but the networks' features, beside ResNet-18's features at 224 px."""
    train = sampled(args.images / "train", 8000, scratch / "train.csv")
    val = sampled(args.images / "val", 2000, scratch / "val.csv")
    table = Extractor.table
    seconds = []

    def timed(extractor: Extractor, source: Source, title: str) -> Any:
        start = time.process_time()
        found = table(extractor, source, title)
        seconds.append(time.process_time() - start)
        return found

    start = time.process_time()
    with mock.patch.object(Extractor, "table", timed):  # the probes' work does not depend on size
        evaluation = solo.evaluate(RESNET, train, val, out=scratch / "out", size=32, workers=0)
    rest = time.process_time() - start - sum(seconds[:4])  # reading raw pixels counts
    count = evaluation.train_images + evaluation.val_images
    print(f"{count} images: {rest:.0f} s beside the features")
    for precision in ("32-true", "bf16-mixed"):
        extractor = Extractor(RESNET, size=224, precision=precision, workers=0, batch_size=16)
        source = all_images(val, ReadOptions())
        for part in (16, 128):  # the first warms up
            timed(extractor, Subset(source, np.arange(part)), "")
        features = seconds[-1] * count / part
        print(f"{precision} features, scaled: {features:.0f} s. Ratio: {rest / features:.2f}")


def scale(args: argparse.Namespace, scratch: Path) -> None:
    """`curate` on synthetic embeddings, of which 1% are copies. There are no image files."""
    fingerprint = embed.model_fingerprint(Extractor(args.model, **options(args)))
    random = np.random.default_rng(0)
    for count in args.counts:
        feats = random.standard_normal((count, args.width), np.float32)
        feats += 0.5 * feats[random.integers(0, 1000, count)]  # a thousand loose clusters
        pairs = count // 100
        feats[-pairs:] = feats[:pairs] + 0.15 * random.standard_normal((pairs, args.width))
        paths = [f"{scratch}/{number}.jpg" for number in range(count)]
        stored = scratch / "features.npz"
        version = embed.FORMAT_VERSION
        np.savez(stored, embeddings=feats, paths=paths, model=fingerprint, format_version=version)
        print(f"{count:,} embeddings of {feats.nbytes / 1e6:.0f} MB, {pairs:,} copies:", flush=True)
        del feats, paths
        process = multiprocessing.get_context("spawn").Process(target=_curate, args=(args, stored))
        process.start()
        process.join()


def _curate(args: argparse.Namespace, stored: Path) -> None:
    def status(name: str) -> float:
        return int(Path("/proc/self/status").read_text().split(name)[1].split()[0]) * 1024 / 1e6

    solo.load_backbone(args.model)
    before = status("VmRSS:")
    start = time.process_time()
    curation = solo.curate(args.model, stored, stored.with_name("out"), **options(args))
    print(
        f"  {time.process_time() - start:.0f} s, {status('VmHWM:') - before:.0f} MB above the "
        f"{before:.0f} MB of the libraries, {len(curation.duplicates):,} groups"
    )


def pick(args: argparse.Namespace, scratch: Path) -> None:
    """Accuracy with picked labels and with random ones, from 20 random halves of the images."""
    extractor = Extractor(args.model, **options(args))
    feats = {}
    labels = {}
    for split, count in (("train", 3000), ("val", 1000)):
        listing = sampled(args.images / split, count, scratch / f"{split}.csv")
        source = all_images(listing, ReadOptions())
        feats[split] = extractor.table(source, split)[1]
        labels[split] = torch.from_numpy(source.labels).long()
    classes = len(source.classes)
    units = torch.nn.functional.normalize(feats["train"])

    def accuracy(rows: np.ndarray) -> float:
        weights = torch.ones(len(rows))
        chosen = Examples(feats["train"][rows], labels["train"][rows], weights, classes, "softmax")
        predicted = fit_probe(chosen, rows)(feats["val"]).argmax(1)
        return 100 * float((predicted == labels["val"]).float().mean())

    random = np.random.default_rng(0)
    for count in (classes, 5 * classes, 20 * classes):
        pools = [random.permutation(len(units))[: len(units) // 2] for _ in range(20)]
        picked = np.array([accuracy(selection.typical(units, pool, count)) for pool in pools])
        drawn = np.array([accuracy(pool[:count]) for pool in pools])
        gains = picked - drawn
        margin = t_quantile(len(gains) - 1) * gains.std(ddof=1) / len(gains) ** 0.5
        print(
            f"{count} labels: picked {picked.mean():.1f}, random {drawn.mean():.1f}, "
            f"gain {gains.mean():+.1f} ± {margin:.1f}"
        )


def main() -> None:
    sections = {section.__name__: section for section in (overhead, scale, pick)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=sections)
    explanation = "a folder with train/ and val/"
    parser.add_argument("images", type=Path, nargs="?", help=explanation)
    parser.add_argument("--model", default=RESNET)
    parser.add_argument("--size", type=int)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--counts", type=int, nargs="+", default=[25_000, 250_000])
    parser.add_argument("--width", type=int, default=384, help="of the synthetic embeddings")
    args = parser.parse_args()
    if args.images is None and args.section != "scale":
        parser.error(f"{args.section} needs a folder of images")
    with tempfile.TemporaryDirectory(prefix="solo-measure-") as scratch:
        sections[args.section](args, Path(scratch))


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"  # for faiss, and for child processes
    torch.set_num_threads(1)
    main()
