"""`solo check`: what a collection holds, and what is wrong with it."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from solo import outputs, rng, storage
from solo.config.schema import Config
from solo.curation import sheets
from solo.curation.box_check import box_lines, check_boxes
from solo.data.augment.views import Augmented, Centred
from solo.data.dataset import open_dataset
from solo.data.decode.decoder import Decoder, UnreadableImage
from solo.data.infer.description import some
from solo.data.infer.mask_values import read_values, survey
from solo.data.inputs import Images, open_any, places_of, validation_images
from solo.data.loader import Pipeline
from solo.data.order import Job
from solo.data.sources.base import Source
from solo.data.sources.locate import holds_splits
from solo.data.sources.options import ReadOptions
from solo.data.sources.splits import ALL, TRAIN, choose_split, split_names, take_split
from solo.data.sources.targets import Masks
from solo.data.sources.text import in_chunks
from solo.errors import ConfigError, DataError, SoloError, log
from solo.machine import usable_cores
from solo.plan.resolve import resolve_for_loading
from solo.reports.pictures import Display, sheet
from solo.storage import Place
from solo.terminal import printable

_SHEET = "annotations.png"
_SHOWN = 10
_BATCH = 256

Sizes = dict[int, tuple[int, ...]]  # the height and width of each readable image, by its position


def check(
    images: Images, val: Images | None = None, out: Place | None = None, **options: Any
) -> dict[str, Any]:
    """Decode every image. A collection that holds splits is checked split by split.

    Args:
        images: a folder, table, archive or pattern, a list of them, or a torch Dataset.
        val: validation images that lie elsewhere.
        out: where to draw a PNG sheet of some images with their boxes or masks, if they have any.
        options: how to read them, by the keys of the `data` block, such as `label_column`.

    Returns:
        What `solo check --json` prints: `splits` (each one's counts, classes, sizes, modes and
        unreadable files), `duplicates` (groups of images with the same pixels), `shared` (those
        groups that span splits), `description` (how the collection is read) and, if it has any,
        `masks` (their classes, and as `wrong_size` those of another size than their image),
        `boxes` (their format, counts and flaws), `sheet` (its path) and `missing` (the paths in
        its metadata that have no file).

    Example:
        solo.check("photos")["splits"]["train"]["classes"]  # {'cat': 120, 'dog': 115}
    """
    report, sources = examine(images, val, options)
    if out is not None and (picture := sheets.annotated(sources)):
        report["sheet"] = save_sheet([picture], out, [*places_of(images), *places_of(val)])
    return report


def examine(
    images: Images, val: Images | None, options: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Source]]:
    """The report of `check`, and the splits that it is about."""
    reading = ReadOptions(**options).for_targets("auto")
    collection = open_any(images, "IMAGES", replace(reading, split=ALL))
    if holds_splits(collection) and not (reading.split or val):
        sources = {name: take_split(collection, name) for name in split_names(collection)}
    else:
        sources = {"train": choose_split(collection, reading.split, [TRAIN], "IMAGES")}
    if val is not None:
        sources["val"] = validation_images(val, reading)
    owners: dict[bytes, list[tuple[str, int]]] = defaultdict(list)
    sizes: dict[str, Sizes] = {name: {} for name in sources}
    splits = {name: _check_split(name, sources[name], owners, sizes[name]) for name in sources}
    groups = [group for group in owners.values() if len(group) > 1]
    named = [[sources[split].name(index) for split, index in group] for group in groups]
    shared = [names for names, group in zip(named, groups, strict=True) if len(dict(group)) > 1]
    report = {"splits": splits, "duplicates": named, "shared": shared}
    if missing := dict.fromkeys(p for each in sources.values() for p in each.description.missing):
        report["missing"] = list(missing)
    if isinstance(collection.targets, Masks):
        report["masks"] = _check_masks(sources, sizes, collection.targets.stated_values)
    if boxes := check_boxes(sources, sizes):
        report["boxes"] = boxes
    return report | {"description": collection.description.as_json()}, sources


def _check_masks(
    sources: dict[str, Source], sizes: dict[str, Sizes], stated_values: str
) -> dict[str, Any]:
    surveys = []
    unreadable = {}
    wrong_size = {}
    for split, source in sources.items():
        masks = source.targets
        if not isinstance(masks, Masks):
            continue
        for index in tqdm(_fetched(masks), "masks", masks.known.sum(), unit="mask", disable=None):
            name = masks.name(index)
            try:
                found, pixels = survey(masks.open(index), name)
            except DataError as error:
                unreadable[name] = getattr(error, "reason", str(error))
                continue
            surveys.append(found)
            size = sizes[split].get(index, pixels.shape)
            if size != pixels.shape:
                wrong_size[name] = f"{_in_words(pixels.shape)}, but its image is {_in_words(size)}"
    names: list[str] = []
    notes: list[str] = []
    try:
        if surveys:
            values = read_values(surveys, stated_values)
            names, notes = values.names, values.notes
    except DataError as error:
        notes = [str(error)]
    return {
        "count": len(surveys),
        "classes": names,
        "notes": notes,
        "unreadable": unreadable,
        "wrong_size": wrong_size,
    }


def _fetched(masks: Masks) -> Iterator[int]:
    """The positions of the known masks. Those in a bucket are fetched a batch ahead."""

    def fetch(index: int) -> None:
        files, position = masks.find(index)
        if isinstance(files, Source):
            files.fetch(position, False)

    are_remote = any(getattr(files, "remote_bytes", 0) for files in masks.sources)
    for batch in in_chunks(np.flatnonzero(masks.known).tolist(), _BATCH):
        if are_remote:
            list(storage.side_by_side(fetch, batch))
        yield from batch


def _in_words(size: tuple[int, ...]) -> str:
    return f"{size[1]}×{size[0]}"


def _looked_at(source: Source) -> Iterator[tuple[tuple[int, ...], str, bytes] | UnreadableImage]:
    decoder = Decoder()
    # Blocks that are stored in another order might leave the cache between their images.
    with_block = bool(source.remote_bytes) and (
        source.blocks().order is None or source.remote_bytes < storage.cache_budget()
    )

    def look(index: int) -> tuple[tuple[int, ...], str, bytes] | UnreadableImage:
        try:
            image = source.stored(index)
            name = source.name(index)
            samples = decoder.samples(image, name) if isinstance(image, bytes) else image
            pixels = decoder.fitted(samples, name)
            if samples.doubt and index == 0:
                log.warning(samples.doubt)
        except UnreadableImage as error:
            return error
        digest = hashlib.sha256(str(pixels.shape).encode())
        digest.update(pixels.data)
        bands = f", {pixels.shape[2]} bands" if pixels.shape[2] > 4 else ""
        kind = samples.kind if "×" in samples.kind else samples.kind + bands
        return pixels.shape[:2], kind, digest.digest()[:16]

    with ThreadPoolExecutor(usable_cores()) as pool:
        for start in range(0, len(source), _BATCH):
            batch = range(start, min(start + _BATCH, len(source)))
            if source.remote_bytes:
                list(storage.side_by_side(lambda index: source.fetch(index, with_block), batch))
            yield from pool.map(look, batch)


def _check_split(
    name: str, source: Source, owners: dict[bytes, list[tuple[str, int]]], sizes: Sizes
) -> dict[str, Any]:
    """Also fills `owners` with the images of each digest, and `sizes`."""
    modes = Counter[str]()
    unreadable = {}
    for index, found in enumerate(
        tqdm(_looked_at(source), name, len(source), unit="image", disable=None)
    ):
        if isinstance(found, UnreadableImage):
            unreadable[found.name] = found.reason
        else:
            sizes[index] = found[0]
            modes[found[1]] += 1
            owners[found[2]].append((name, index))
    unlabelled, *counts = np.bincount(source.labels + 1, minlength=len(source.classes) + 1).tolist()
    by_area = sorted(sizes.values(), key=np.prod)
    picks = {"smallest": 0, "median": len(by_area) // 2, "largest": -1} if by_area else {}
    return {
        "images": len(source),
        "classes": dict(zip(source.classes, counts, strict=True)),
        "unlabelled": unlabelled,
        **({"targets": source.targets.kind} if source.targets else {}),
        "sizes": {word: _in_words(by_area[i]) for word, i in picks.items()},
        "modes": dict(modes.most_common()),
        "unreadable": unreadable,
    }


def as_text(report: dict[str, Any]) -> str:
    def listed(items: list[str]) -> list[str]:
        more = [f"and {len(items) - _SHOWN} more (--json lists all)"] if len(items) > _SHOWN else []
        return [f"    {item}" for item in items[:_SHOWN] + more]

    lines = []
    for name, split in report["splits"].items():
        classes = split["classes"]
        unreadable = split["unreadable"]
        lines.append(f"{name}: {split['images']} images")
        lines.append(f"  Classes: {len(classes)}, and {split['unlabelled']} images without one")
        lines += listed([f"{c}: {n}" for c, n in sorted(classes.items(), key=lambda item: item[1])])
        if "targets" in split:
            lines.append(f"  Targets: {split['targets']}")
        lines.append(
            f"  Sizes: {', '.join(f'{word} {size}' for word, size in split['sizes'].items())}"
        )
        lines.append(f"  Modes: {', '.join(f'{mode} ({n})' for mode, n in split['modes'].items())}")
        lines.append(f"  Unreadable: {len(unreadable)}")
        lines += listed([f"{image}: {why}" for image, why in unreadable.items()])
    if missing := report.get("missing"):
        lines.append(f"Listed in the metadata, but without a file: {len(missing)}")
        lines += listed(missing)
    if masks := report.get("masks"):
        lines.append(f"Masks: {masks['count']}")
        lines.append(f"  Classes ({len(masks['classes'])}): {some(masks['classes'], 30)}")
        lines += [f"  {note}" for note in masks["notes"]]
        lines.append(f"  Unreadable: {len(masks['unreadable'])}")
        lines += listed([f"{mask}: {why}" for mask, why in masks["unreadable"].items()])
        lines.append(f"  Of another size than their image: {len(masks['wrong_size'])}")
        lines += listed([f"{mask}: {sizes}" for mask, sizes in masks["wrong_size"].items()])
    if boxes := report.get("boxes"):
        lines += box_lines(boxes, listed)
    lines.append(f"Groups of exact duplicates: {len(report['duplicates'])}")
    lines += listed(
        [" = ".join(group) for group in report["duplicates"] if group not in report["shared"]]
    )
    if len(report["splits"]) > 1:
        lines.append(f"Of those, shared by training and validation: {len(report['shared'])}")
        lines += listed([" = ".join(group) for group in report["shared"]])
    return "\n".join(map(printable, lines))


def save_sheet(pictures: Sequence[Image.Image], out: Place, inputs: Sequence[Place]) -> str:
    """The `pictures`, one below another. Returns the path."""
    with outputs.file(out, "solo check", inputs=inputs) as output:
        whole = sheet([[each] for each in pictures]) if pictures[1:] else pictures[0]
        whole.save(output.draft, "PNG")
    return os.fspath(out)


def offer_sheet(pictures: Sequence[Image.Image], inputs: Sequence[Place]) -> dict[str, str]:
    """A sheet that nobody asked for must neither fail the check nor join the collection."""
    here = os.path.join(storage.real_path("."), "")
    try:
        if any(here.startswith(os.path.join(storage.real_path(each), "")) for each in inputs):
            raise ConfigError("It would lie among the images. Name another place with --out.")
        return {"sheet": save_sheet(pictures, _SHEET, inputs)}
    except SoloError as error:
        log.warning(f"No sheet is drawn. {error}")
        return {}


def views(asked: Config, count: int = 8) -> Image.Image:
    """A sheet with a column for each image: the image, and below it its views."""
    dataset = open_dataset(asked)
    cfg = resolve_for_loading(asked, dataset.stats)
    pipeline = Pipeline.of(cfg)
    view_set = Augmented(cfg.augmentations, cfg.seed)
    indexes = rng.permutation_slice(rng.key(cfg.seed, "sheet"), len(dataset.train), 0, count)
    [plain] = pipeline.evaluation(dataset.train, Centred(view_set.shapes[0], 1.0), count, indexes)
    [batch] = pipeline.training(dataset.train, view_set, [Job(0, indexes)])
    display = Display(pipeline.mean, pipeline.std)
    zoom = max(1, 128 // max(view_set.shapes[0]))
    rows = [
        [
            image.resize((zoom * image.width, zoom * image.height), Image.Resampling.NEAREST)
            for image in display(view)
        ]
        for view in (*plain.views, *batch.views)
    ]
    return sheet(rows)
