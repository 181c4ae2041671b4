"""`solo check`: what a collection holds, and what is wrong with it."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from solo import files, rng
from solo.config import Config
from solo.data.augment.views import Augmented, Centred
from solo.data.dataset import open_dataset
from solo.data.decode.decoder import Decoder, UnreadableImage
from solo.data.loader import Pipeline
from solo.data.order import Job
from solo.data.sources.base import Source
from solo.data.sources.locate import holds_splits, open_images
from solo.files import Places
from solo.machine import usable_cores
from solo.plan.resolve import resolve_for_loading
from solo.tools.pictures import Display, sheet

_SHOWN = 10
_BATCH = 256


def check(images: Places, val: Places | None = None) -> dict[str, Any]:
    """Decode every image. A folder that holds train/ and val/ is checked as those two.

    Returns `splits` (each one's counts, classes, sizes, modes and unreadable files), `duplicates`
    (groups of images with the same pixels) and `shared` (those groups that span splits).
    """
    sources = {"train": open_images(images, "IMAGES", in_order=True)}
    if val:
        sources["val"] = open_images(val, "--val", in_order=True)
    elif holds_splits(sources["train"]) and isinstance(images, str | os.PathLike):
        folders = {name: Path(images, name) for name in sources["train"].classes}
        if all(folder.is_dir() for folder in folders.values()):
            sources = {name: open_images(folder, "IMAGES") for name, folder in folders.items()}
    owners: dict[bytes, list[tuple[str, int]]] = defaultdict(list)
    splits = {name: _check_split(name, source, owners) for name, source in sources.items()}
    groups = [group for group in owners.values() if len(group) > 1]
    named = [[sources[split].name(index) for split, index in group] for group in groups]
    shared = [names for names, group in zip(named, groups, strict=True) if len(dict(group)) > 1]
    return {"splits": splits, "duplicates": named, "shared": shared}


def _looked_at(source: Source) -> Iterator[tuple[tuple[int, ...], str, bytes] | UnreadableImage]:
    decoder = Decoder()

    def look(index: int) -> tuple[tuple[int, ...], str, bytes] | UnreadableImage:
        try:
            image, name = source.stored(index), source.name(index)
            samples = decoder.samples(image, name) if isinstance(image, bytes) else image
            pixels = decoder.fitted(samples, name)
        except UnreadableImage as error:
            return error
        digest = hashlib.sha256(str(pixels.shape).encode())
        digest.update(pixels.data)
        return pixels.shape[:2], samples.kind, digest.digest()[:16]

    with ThreadPoolExecutor(usable_cores()) as pool:
        for start in range(0, len(source), _BATCH):
            yield from pool.map(look, range(start, min(start + _BATCH, len(source))))


def _check_split(
    name: str, source: Source, owners: dict[bytes, list[tuple[str, int]]]
) -> dict[str, Any]:
    sizes, modes, unreadable = Counter[tuple[int, ...]](), Counter[str](), {}
    for index, found in enumerate(
        tqdm(_looked_at(source), name, len(source), unit="image", disable=None)
    ):
        if isinstance(found, UnreadableImage):
            unreadable[found.name] = found.reason
        else:
            sizes[found[0]] += 1
            modes[found[1]] += 1
            owners[found[2]].append((name, index))
    unlabelled, *counts = np.bincount(source.labels + 1, minlength=len(source.classes) + 1).tolist()
    by_area = sorted(sizes.elements(), key=np.prod)
    picks = {"smallest": 0, "median": len(by_area) // 2, "largest": -1} if by_area else {}
    return {
        "images": len(source),
        "classes": dict(zip(source.classes, counts, strict=True)),
        "unlabelled": unlabelled,
        "sizes": {word: f"{by_area[i][1]}×{by_area[i][0]}" for word, i in picks.items()},
        "modes": dict(modes.most_common()),
        "unreadable": unreadable,
    }


def as_text(report: dict[str, Any]) -> str:
    def listed(items: list[str]) -> list[str]:
        more = [f"and {len(items) - _SHOWN} more (--json lists all)"] if len(items) > _SHOWN else []
        return [f"    {item}" for item in items[:_SHOWN] + more]

    lines = []
    for name, split in report["splits"].items():
        classes, unreadable = split["classes"], split["unreadable"]
        lines.append(f"{name}: {split['images']} images")
        lines.append(f"  Classes: {len(classes)}, and {split['unlabelled']} images without one")
        lines += listed([f"{c}: {n}" for c, n in sorted(classes.items(), key=lambda item: item[1])])
        lines.append(
            f"  Sizes: {', '.join(f'{word} {size}' for word, size in split['sizes'].items())}"
        )
        lines.append(f"  Modes: {', '.join(f'{mode} ({n})' for mode, n in split['modes'].items())}")
        lines.append(f"  Unreadable: {len(unreadable)}")
        lines += listed([f"{image}: {why}" for image, why in unreadable.items()])
    lines.append(f"Groups of exact duplicates: {len(report['duplicates'])}")
    lines += listed(
        [" = ".join(group) for group in report["duplicates"] if group not in report["shared"]]
    )
    if len(report["splits"]) > 1:
        lines.append(f"Of those, shared by training and validation: {len(report['shared'])}")
        lines += listed([" = ".join(group) for group in report["shared"]])
    return "\n".join(map(files.printable, lines))


def draw_views(asked: Config, path: Path, count: int = 8) -> None:
    """A sheet with a column for each image: the image, and below it its views."""
    dataset = open_dataset(asked)
    cfg = resolve_for_loading(asked, dataset.facts)
    pipeline = Pipeline.of(cfg)
    view_set = Augmented(cfg.augmentations, cfg.seed)
    indexes = rng.permutation(rng.key(cfg.seed, "sheet"), len(dataset.train))[:count]
    [plain] = pipeline.evaluation(dataset.train, Centred(view_set.sizes[0], 1.0), count, indexes)
    [batch] = pipeline.training(dataset.train, view_set, [Job(0, indexes)])
    display, zoom = Display(pipeline.mean, pipeline.std), max(1, 128 // view_set.sizes[0])
    rows = [
        [
            image.resize((zoom * image.width,) * 2, Image.Resampling.NEAREST)
            for image in display(view)
        ]
        for view in (*plain.views, *batch.views)
    ]
    with files.atomic_write(path) as file:
        sheet(rows).save(file, "PNG")
