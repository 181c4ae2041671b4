"""An annotation file in place of a collection: `instances_train.json`, or a `data.yaml`."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from solo import storage
from solo.data.boxes import search, yolo
from solo.data.boxes.documents import Document, decoded
from solo.data.boxes.pairing import Pairing
from solo.data.boxes.reading import Reading
from solo.data.infer.description import Part
from solo.data.sources.addresses import normalised, resolved
from solo.data.sources.base import Source, Subset
from solo.data.sources.folders import Files, files_below, is_image
from solo.data.sources.options import ReadOptions, option
from solo.data.sources.splits import TEST, TRAIN, VAL, put_in_split
from solo.errors import ConfigError, DataError

SUFFIXES = (".json", ".xml", *yolo.YAML)
_LARGEST_YAML = 1 << 20


def open_annotations(
    path: str, options: ReadOptions, open_place: Callable[[str], list[Source]]
) -> list[Source]:
    """The images that the file names. `open_place` opens a folder or a list."""
    if path.lower().endswith(yolo.YAML):
        return _open_yaml(path, options, open_place)
    shelf = search.Shelf([path])
    document = Reading(shelf, options, shelf, frozenset([path])).read(path)
    if not document or not document.records:
        raise DataError(
            f"{path} is not a folder, an image or a file of boxes such as COCO JSON. Save a table "
            "as CSV or as JSON Lines (.jsonl)."
        )
    homes = search.upwards(os.path.dirname(path))
    if options.root:
        homes = [storage.absolute(options.root), *(homes if options.for_validation else ())]
    best: tuple[int, Source | None] = (-1, None)
    for files in _candidates(document, homes):
        pairing = Pairing([normalised(files.name(index)) for index in range(len(files))])
        matches = pairing.pair([document])
        exact = sum(match.score[0] >= 0 for match in matches.values())  # with their extension
        if matches and exact > best[0]:
            images = Subset(files, np.array(sorted(matches)))
            images.document = document
            about = Part("files", os.path.basename(path))
            images.describe(images=about, boxes=about, missing=tuple(pairing.unmatched))
            best = exact, images
        if 2 * exact > len(document.records):
            break
    if best[1]:
        return [best[1]]
    raise DataError(
        f"{path} names no image that exists in or below {homes[-1]}, such as "
        f"{document.records[0].image}. Set {option('root')} to the images' folder."
    )


def _candidates(document: Document, homes: list[str]) -> Iterator[Source]:
    """The files at the stated paths if they are all there, and then all below each of `homes`."""
    stated = [record.image.replace("\\", "/") for record in document.records]
    for home in homes:
        places = (resolved(home, path) if is_image(path) else None for path in stated)
        if all(place and storage.is_file(place) for place in places):
            yield Files(home, sorted(set(stated)))
    for home in homes:
        yield Files(home, filter(is_image, files_below(home)))


def _open_yaml(
    path: str, options: ReadOptions, open_place: Callable[[str], list[Source]]
) -> list[Source]:
    about = Part("files", os.path.basename(path))
    parts = []
    for place, split in splits_in(path, options.root).items():
        for part in open_place(place):
            part.drop_labels()
            part.targets = None
            put_in_split(part, split)
            part.description = replace(part.description, splits=about, boxes=about, masks=None)
            parts.append(part)
    return parts


def splits_in(path: str, root: storage.Place | None = None) -> dict[str, str]:
    """The folders and lists of images that a `data.yaml` names, each with its split.

    One that it names twice, as the same folder for `train` and `val`, is in the first split.
    """
    whole = yolo.read_yaml(decoded(search.Shelf().read(path, _LARGEST_YAML), path), path)
    if not whole.get(TRAIN) and not whole.get(VAL):
        raise DataError(f"{path} is not a YOLO data.yaml, with `train`, `val` and `names`.")
    home = os.path.dirname(path)
    stated = whole.get("path") if isinstance(whole.get("path"), str) else ""
    # `path` is often another machine's.
    roots = [resolved(home, stated or "."), home, f"{home}/{os.path.basename(stated or '')}"]
    roots = [storage.absolute(root)] if root else roots
    splits: dict[str, str] = {}
    for split, key in ((TRAIN, TRAIN), (VAL, VAL if VAL in whole else "valid"), (TEST, TEST)):
        listed = whole.get(key) or []
        for entry in listed if isinstance(listed, list) else [listed]:
            place = _place(entry, list(filter(None, roots))) if isinstance(entry, str) else None
            if not place and (split == TEST or entry in ("null", "~")):
                continue
            if not place or place.lower().endswith(yolo.YAML):
                shown = f" at {entry}" if isinstance(entry, str) else ""
                raise ConfigError(
                    f"{path}: there are no images of `{key}`{shown}. Set {option('root')} to the "
                    "folder in which its paths start."
                )
            splits.setdefault(place, split)
    return splits


def _place(entry: str, roots: list[str]) -> str | None:
    """Roboflow writes `../train/images` for `train/images`, and others an absolute path."""
    names = entry.replace("\\", "/").split("/")
    ends = ["/".join(names[start:]) for start in range(len(names))]
    ends = (
        [ends[1], ends[0]] if names[0] == ".." and len(ends) > 1 else ends[: max(len(ends) - 1, 1)]
    )
    places = (resolved(root, end) for end in ends for root in roots)
    return next((normalised(place) for place in places if place and storage.exists(place)), None)
