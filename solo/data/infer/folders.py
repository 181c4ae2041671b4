"""What the names of folders say: each image's class and its split."""

from dataclasses import dataclass

import numpy as np

from solo.data.infer.description import Part
from solo.data.infer.listing import Folder, Listing, shared_depth, without_roles
from solo.data.sources.splits import TRAIN, are_splits, role
from solo.data.sources.text import Coded

CLASS_FOLDERS = Part(
    "folders", "the folders", advice="If the folders are not classes, set data.no_labels=true."
)
SPLIT_FOLDERS = Part("folders", "the folders")
_DEEPEST_SPLIT = 3


@dataclass(frozen=True)
class Folders:
    classes: Coded | None
    splits: Coded | None


def read_folders(codes: np.ndarray, folders: list[Folder], skip: int) -> Folders:
    """An image's class is its first folder below the top `skip` that is not a split."""
    depth = _split_depth(folders, skip)
    splits = None
    if depth is not None:
        names = [folder[depth] if len(folder) > depth else "other" for folder in folders]
        splits = Coded(codes, names).renamed(names)
        folders = [folder[:depth] + folder[depth + 1 :] for folder in folders]
        skip = min(depth, shared_depth(folders))
    return Folders(Coded(codes, [f[skip] if len(f) > skip else "" for f in folders]), splits)


def read_folders_beside_masks(listing: Listing, images: np.ndarray) -> Folders:
    """Here folders are as often cities or patients, so they are classes only if they act so."""
    used, codes = np.unique(listing.codes[images], return_inverse=True)
    folders = [without_roles(listing.folders[code]) for code in used]
    found = read_folders(codes, folders, shared_depth(folders))
    return found if _act_as_classes(found) else Folders(None, found.splits)


def _act_as_classes(found: Folders) -> bool:
    assert found.classes
    codes, names = found.classes.renamed(found.classes.values)
    counts = np.bincount(codes)[[bool(name) for name in names]]
    if len(counts) < 2 or np.median(counts) < 2:
        return False
    if not found.splits:
        return True
    in_train = np.array([role(name) == TRAIN for name in found.splits.values])[found.splits.codes]
    return not in_train.any() or bool(np.isin(codes[~in_train], codes[in_train]).any())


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
