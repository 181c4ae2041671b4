"""From what a user names (folders, lists, archives, patterns) to a source."""

import glob
import os
import re
from pathlib import Path

from solo.data.decode.decoder import EXTENSIONS
from solo.data.sources import archives, lists, packs
from solo.data.sources.base import Chain, Source
from solo.data.sources.folders import Files, files_below, images_among, is_image, top_folders
from solo.data.sources.tables import H5Images, ParquetImages
from solo.errors import DataError, log
from solo.files import Places, listed

_CONTAINERS = {
    ".tar": archives.read_tar,
    ".zip": archives.read_zip,
    ".h5": H5Images,
    ".hdf5": H5Images,
    ".parquet": ParquetImages,
}
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing", "unlabeled"}


def open_images(paths: Places, key: str, in_order: bool = False) -> Source:
    """`key` names them in messages. `in_order` promises to read them front to back."""
    found = [match for path in listed(paths) for match in _matches(os.path.abspath(path), key)]
    parts = [part for path in found for part in _open(path, key) if len(part)]
    if not parts:
        where = ", ".join(found) or "it"
        raise DataError(f"{key}: {where} holds no images ({' '.join(EXTENSIONS)}).")
    if not in_order and any(isinstance(part, ParquetImages) for part in parts):
        raise DataError(
            f"{key}: Parquet cannot be read in a shuffled order. Run `solo pack {found[0]} --out "
            "FOLDER` once, and give that folder."
        )
    return parts[0] if len(parts) == 1 else Chain(parts)


def _matches(path: str, key: str) -> list[str]:
    """A path as it is, or else as a pattern: `*.tar`, or WebDataset's `{000..009}`."""
    if os.path.exists(path):
        return [path]
    if span := re.search(r"\{(\d{1,7})\.\.(\d{1,7})\}", path):
        numbers = (str(n).zfill(len(span[1])) for n in range(int(span[1]), int(span[2]) + 1))
        return [found for n in numbers for found in _matches(path.replace(span[0], n, 1), key)]
    if matches := sorted(glob.glob(path)):
        return matches
    raise DataError(f"{key}: there is no file or folder {path}.")


def _open(path: str, key: str) -> list[Source]:
    suffix = os.path.splitext(path)[1].lower()
    if os.path.isdir(path):
        return _open_folder(path)
    if suffix in _CONTAINERS:
        return [_CONTAINERS[suffix](path)]
    if suffix in lists.SUFFIXES:
        return [lists.read_list(path)]
    if is_image(path):
        return [Files("", [path], [""])]
    advice = "Unpack it first." if suffix in (".gz", ".tgz", ".xz", ".bz2", ".7z", ".rar") else ""
    kinds = " ".join((*lists.SUFFIXES, *_CONTAINERS))
    raise DataError(f"{key}: {path} is not a folder, an image or one of {kinds}. {advice}".strip())


def _open_folder(root: str) -> list[Source]:
    if os.path.exists(os.path.join(root, packs.MANIFEST)):
        return [packs.read_pack(Path(root))]
    paths = files_below(root)
    containers = [p for p in paths if p.lower().endswith(tuple(_CONTAINERS))]
    if images := images_among(root, paths):
        if len(containers) > len(images):
            log.warning("%s holds both images and archives. Only the images are read.", root)
        return [Files(root, images, top_folders(images))]
    return [part for path in containers for part in _open(os.path.join(root, path), root)]


def holds_splits(source: Source) -> bool:
    """Whether its "classes" are really train/ and val/."""
    names = {name.lower() for name in source.classes}
    return bool(names & {"train", "training"}) and len(names & _SPLITS) > 1
