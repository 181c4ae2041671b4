"""What the paths in a folder or an archive say: each image's class, its split and its mask."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from solo.data.sources.base import Source, Subset
from solo.data.sources.splits import are_splits, role
from solo.data.sources.targets import ABSENT, Masks
from solo.data.sources.text import Coded, Names, words
from solo.errors import DataError, log

IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "photo", "photos", "picture"}
IMAGE_WORDS |= {"pictures", "frames", "scans", "tiles", "input", "inputs", "rgb", "raw"}
MASK_WORDS = {"mask", "masks", "seg", "segs", "segmentation", "segmentations", "gt", "gts", "truth"}
MASK_WORDS |= {"groundtruth", "annotation", "annotations", "ann", "annot", "trimaps"}
_MASK_FOLDER_WORDS = MASK_WORDS | {"label", "labels", "target", "targets"}
_MASK_SUFFIX = re.compile(r"[._ -](mask|seg|segmentation|gt|label|labels)$", re.IGNORECASE)
_ANY_MASK_WORD = re.compile("|".join(sorted(_MASK_FOLDER_WORDS)).encode(), re.IGNORECASE)
_DEEPEST_SPLIT = 3

Folder = tuple[str, ...]


def folders_of(paths: Names) -> tuple[np.ndarray, list[Folder]]:
    """Each path's position among the distinct folders, and those folders."""
    codes, names = Coded.of(path.rpartition("/")[0] for path in paths)
    return codes, [tuple(name for name in folder.split("/") if name) for folder in names]


def shared_depth(folders: Sequence[Folder]) -> int:
    """How many folders hold everything, such as the one that was zipped."""
    return len(posixpath.commonprefix(folders)) if folders else 0


def organise(source: Source, paths: Names, where: str, skip: int = 0) -> Source:
    """`source` without its masks, and labelled by its first folders below the top `skip`."""
    codes, folders = folders_of(paths)
    masks = _pair_masks(paths, codes, folders, where)
    if masks is None:
        _label_by_folders(source, codes, folders, skip)
        return source
    kept, partners = masks
    images = Subset(source, kept)
    images.targets = Masks.at(source, partners)
    used, codes = np.unique(codes[kept], return_inverse=True)
    without_roles = [_without_role(folders[code]) for code in used]
    _label_by_folders(images, codes, without_roles, shared_depth(without_roles))
    if len(images.classes) < 2 or np.median(np.bincount(images.labels + 1)[1:]) < 2:
        images.drop_labels()
    return images


def _label_by_folders(source: Source, codes: np.ndarray, folders: list[Folder], skip: int) -> None:
    depth = _split_depth(folders, skip)
    if depth is not None:
        splits = [folder[depth] if len(folder) > depth else "other" for folder in folders]
        source.splits = Coded(codes, splits).renamed(splits)
        folders = [folder[:depth] + folder[depth + 1 :] for folder in folders]
        skip = min(depth, shared_depth(folders))
    source.label_by(Coded(codes, [f[skip] if len(f) > skip else "" for f in folders]))


def _split_depth(folders: list[Folder], skip: int) -> int | None:
    """Splits lie at the top, or a little deeper, as in `images/train` or `bottle/train`."""
    top = max(skip, shared_depth(folders))
    for depth in range(top, top + _DEEPEST_SPLIT):
        names = [folder[depth] if len(folder) > depth else "" for folder in folders]
        if are_splits(names) and (
            depth == top or sum(map(bool, map(role, names))) > len(names) / 2
        ):
            return depth
    return None


def _has_word(folder: Folder, wanted: set[str]) -> bool:
    return any(wanted.intersection(words(name)) for name in folder)


def _without_role(folder: Folder) -> Folder:
    """`train/images`, `masks/train` and `train_masks` are all `train`."""
    roles = IMAGE_WORDS | _MASK_FOLDER_WORDS
    names = [role(name) if roles.intersection(words(name)) else name for name in folder]
    return tuple(name for name in names if name)


def _pair_masks(
    paths: Names, codes: np.ndarray, folders: list[Folder], where: str
) -> tuple[np.ndarray, np.ndarray] | None:
    """The positions of the images and of each one's mask, if some of the files are masks.

    A mask has its image's stem. It lies in `masks/` beside `images/`, or ends in `_mask`.
    """
    if not _ANY_MASK_WORD.search(paths.text):
        return None
    top = shared_depth(folders)
    folders = [folder[top:] for folder in folders]
    for_masks = [_has_word(folder, _MASK_FOLDER_WORDS) for folder in folders]
    # `with_mask` beside `without_mask` are classes, even if both count their files from 0.
    for_images = [
        not masks and _has_word(folder, IMAGE_WORDS)
        for folder, masks in zip(folders, for_masks, strict=True)
    ]
    by_folder = any(for_images) and any(for_masks)
    places = [_without_role(folder) for folder in folders] if by_folder else folders
    masks: dict[tuple[Folder, str], int] = {}
    is_mask = np.zeros(len(paths), bool)
    for position, (path, code) in enumerate(zip(paths, codes.tolist(), strict=True)):
        stem, suffixes = _MASK_SUFFIX.subn("", _stem(path))
        if suffixes or (by_folder and for_masks[code]):
            masks.setdefault((places[code], stem), position)
            is_mask[position] = True
    if not masks or is_mask.all():
        return None
    images = np.flatnonzero(~is_mask)
    partners = np.array(
        [masks.get((places[codes[i]], _stem(paths[i])), ABSENT) for i in images.tolist()]
    )
    paired = int((partners != ABSENT).sum())
    if paired >= (len(masks) if by_folder else len(images)) / 2:
        if paired < len(masks):
            log.warning("%s: %d masks have no image of their name.", where, len(masks) - paired)
        return images, partners
    _refuse_unpaired(folders, where)
    return None


def _stem(path: str) -> str:
    return posixpath.splitext(path.rpartition("/")[2])[0]


def _refuse_unpaired(folders: list[Folder], where: str) -> None:
    tops = Counter(folder[0] for folder in folders if folder)
    images = [name for name in tops if name.lower() in IMAGE_WORDS]
    masks = [name for name in tops if name.lower() in MASK_WORDS]
    if len(tops) == 2 and images and masks:
        raise DataError(
            f"{where} holds {images[0]}/ and {masks[0]}/, but their files' names do not match. "
            f"Name each mask as its image, or give only {images[0]}/."
        )
