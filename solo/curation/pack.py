"""`solo pack`: any collection as WebDataset shards with an index."""

import contextlib
import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tqdm import tqdm

from solo import outputs, progress, storage
from solo.curation.pack_shard import write_shard
from solo.data.boxes.attach import has_boxes
from solo.data.boxes.outlines import OutlineMasks
from solo.data.infer.summary import summary
from solo.data.inputs import Images, open_any, places_of
from solo.data.skipping import Skipped, too_many, write_list
from solo.data.sources import labels, pack_index, packs
from solo.data.sources.base import Chain, Source
from solo.data.sources.locate import NoImages
from solo.data.sources.options import ReadOptions, option
from solo.data.sources.splits import ALL, choose_split
from solo.data.sources.targets import Boxes, Masks
from solo.data.sources.videos import SUFFIXES, Frames, is_video, videos_in
from solo.errors import ConfigError, SoloError, log
from solo.machine import usable_cores
from solo.serialization import read_json, write_json
from solo.storage import Place

_VERSION = {"format_version": packs.FORMAT_VERSION}


def pack(
    images: Images,
    out: Place,
    size: int | None = None,
    shard_size: int = 2000,
    workers: int | None = None,
    fps: float | None = None,
    **options: Any,
) -> Path:
    """Write `images` into the folder `out`, or finish doing so. Unreadable images are left out.

    A shard whose images have changed since an earlier call is written again.

    Args:
        images: a folder, table, archive or pattern, a list of them, or a torch Dataset.
        out: the folder for the shards and their indexes.
        size: shrink images whose shorter side is longer than this. Others are copied unchanged.
        shard_size: images in a shard.
        workers: shards that are written at a time; by default, one for each core.
        fps: take this many frames a second from the videos among `images`. Each video is a group.
            By default it is 1 where there are only videos, and otherwise they are left out.
        options: how to read the images, by the keys of the `data` block, such as `label_column`.

    Returns:
        The folder, which every command takes in place of the images.

    Example:
        solo.pack("photos", "packed", size=256)
    """
    for name, value in (("size", size), ("shard_size", shard_size), ("workers", workers)):
        if value is not None and value < 1:
            raise SoloError(f"{name} must be at least 1, not {value}.")
    if fps is not None and not 0 < fps < math.inf:
        raise SoloError(f"--fps must be a number above 0, not {fps}.")
    reading = ReadOptions(**options)
    source = _open(images, fps, reading)
    _refuse_annotations(source)
    settings = {
        **_VERSION,
        "shards": math.ceil(len(source) / shard_size),
        "shard_size": shard_size,
        "size": size,
        "source": source.fingerprint(),
        "classes": source.classes,
    }
    if reading.boxes is None and has_boxes(source, reading):
        settings[packs.HAD_BOXES] = True
        log.warning(
            "IMAGES has boxes or polygons, which a pack does not keep. Pretrain on the pack, and "
            "fine-tune a detector on IMAGES itself."
        )
    inputs = places_of(images)
    with outputs.folder(out, "solo pack", inputs=inputs, adding=(), unrecorded=_is_pack) as output:
        _claim(output, settings)
        _write_shards(source, output, size, shard_size, workers)
        is_indexed = storage.exists(output.path / pack_index.DESCRIPTION)
        if not (is_indexed or isinstance(source.targets, Masks)):
            output.publish(packs.write_index(output.path, output.draft, source.description.keys()))
    return output.path


def _refuse_annotations(source: Source) -> None:
    """Those that an option names. A pack has no place for boxes or polygons."""
    targets = source.targets
    is_drawn = isinstance(targets, Masks) and any(
        isinstance(each, OutlineMasks) for each in targets.sources
    )
    if is_drawn or isinstance(targets, Boxes):
        raise ConfigError(
            f"IMAGES has {'polygons' if is_drawn else 'boxes'}, which a pack does not keep. "
            f"Fine-tune on the collection itself. To pack only its images, for pretraining, leave "
            f"out {option('masks' if is_drawn else 'boxes')}."
        )


def _open(images: Images, fps: float | None, options: ReadOptions) -> Source:
    """The images, and then the frames of the videos."""
    places = places_of(images)
    if fps is None and not any(map(is_video, places)):
        try:
            return open_any(images, "IMAGES", options)
        except NoImages:
            if not all(map(_videos_in, places)):
                raise
    parts: list[Source] = []
    for place in places:
        found = _videos_in(place)
        if not (found and is_video(place)):
            with contextlib.suppress(*([NoImages] if found else ())):
                parts.append(open_any(place, "IMAGES", options))
        if found:
            parts.append(choose_split(Frames(found, fps or 1), options.split, [ALL], "IMAGES"))
            progress.note("\n".join(summary(parts[-1], f"{len(found):,} videos")))
    if not any(isinstance(getattr(part, "whole", part), Frames) for part in parts):
        raise ConfigError(f"--fps is set, but IMAGES has no videos ({' '.join(SUFFIXES)}).")
    source = Chain(parts)
    labels.convert(source, options, "IMAGES")
    return source


def _videos_in(place: Place) -> Source | None:
    return videos_in(storage.absolute(os.path.expanduser(place)))


def _is_pack(folder: Path) -> bool:
    return "shards" in read_json(folder / packs.MANIFEST, packs.FORMAT_VERSION)


def _write_shards(
    source: Source, output: outputs.Output, size: int | None, shard_size: int, workers: int | None
) -> None:
    shards = math.ceil(len(source) / shard_size)
    stop = threading.Event()
    skipped = Skipped()
    with tqdm(total=len(source), unit="image", disable=None) as bar:

        def write(number: int) -> Skipped:
            indexes = range(number * shard_size, min((number + 1) * shard_size, len(source)))
            left_out = write_shard(source, indexes, output, number, size, stop)
            bar.update(len(indexes))
            return left_out

        with ThreadPoolExecutor(workers or usable_cores()) as pool:
            try:
                for left_out in pool.map(write, range(shards)):
                    skipped |= left_out
            finally:
                stop.set()
    if len(skipped) == len(source):
        raise too_many(skipped, "None of the images can be read.")
    if skipped:
        write_list(output.draft / "skipped_images.csv", skipped)
        listed = output.path / "skipped_images.csv"
        log.warning(f"{len(skipped)} unreadable images were left out: see {listed}.")


def _claim(output: outputs.Output, settings: dict[str, Any]) -> None:
    folder = output.path
    manifest = folder / packs.MANIFEST
    stored = read_json(manifest, packs.FORMAT_VERSION) if storage.exists(manifest) else None
    may_differ = {**_VERSION, packs.HAD_BOXES: None}
    if stored and stored | may_differ != settings | may_differ:
        raise SoloError(f"{folder} holds a pack of other images or settings. Choose another --out.")
    if stored != settings:  # so that no earlier release changes a shard behind the index
        write_json(output.draft / packs.MANIFEST, settings)
        output.publish([packs.MANIFEST])
