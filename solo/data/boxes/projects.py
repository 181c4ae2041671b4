"""The folder of a YOLO project, whose `data.yaml` says which of its images are the data."""

import contextlib
import os

from solo import storage
from solo.data.boxes import entries, yolo
from solo.data.infer.listing import has_word, stem_of
from solo.data.infer.words import MASK_WORDS
from solo.data.sources.folders import files_below, is_image
from solo.data.sources.options import ReadOptions
from solo.errors import ConfigError, DataError

_MOST_YAMLS = 64  # that are read, from the top of the folder down


def yaml_in_place_of(path: str, options: ReadOptions) -> str:
    """The `data.yaml` that describes the folder `path`, or else `path` itself.

    Such a folder often holds plots and predictions too, as in `runs/`. A command that reads no
    annotations takes all the images in it.
    """
    reads_annotations = options.sought and (options.reads_boxes or options.sought == "masks")
    if not reads_annotations or options.stated(["boxes", "masks", "root"]):
        return path
    paths = files_below(path) if storage.is_folder(path) else []
    yamls = sorted((p for p in paths if p.lower().endswith(yolo.YAML)), key=_depth)[:_MOST_YAMLS]
    found = [name for name in yamls if _is_about(f"{path}/{name}", path)]
    if not found or any(_depth(name) == _depth(found[0]) for name in found[1:]):
        return path
    images = list(filter(is_image, paths))
    texts = {stem_of(name) for name in paths if name.lower().endswith(".txt")}
    has_labels = not texts.isdisjoint(map(stem_of, images))  # class folders may have a data.yaml
    has_masks = any(has_word(folder, MASK_WORDS) for folder in set(map(os.path.dirname, images)))
    return f"{path}/{found[0]}" if has_labels and (options.needs_boxes or not has_masks) else path


def _depth(path: str) -> int:
    return path.count("/")


def _is_about(yaml: str, folder: str) -> bool:
    """Whether this is a `data.yaml` whose splits all lie in `folder`."""
    with contextlib.suppress(ConfigError, DataError):
        return all(f"{place}/".startswith(f"{folder}/") for place in entries.splits_in(yaml))
    return False
