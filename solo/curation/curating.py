"""`solo curate`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solo import files, outputs, runs
from solo.backbones.store import Model
from solo.curation import choosing, copies, page, search
from solo.data.decode.decoder import Decoder
from solo.data.sources.base import Chain, Source, Subset
from solo.data.sources.folders import Files
from solo.data.sources.locate import open_images
from solo.data.sources.options import ReadOptions
from solo.data.sources.splits import TRAIN
from solo.errors import ConfigError, DataError, log
from solo.files import Place, Places
from solo.tools import embedding_files
from solo.tools.features import Extractor
from solo.tools.inputs import all_images, validation_images

_NEIGHBOURS = 10
_PROPOSED = 5  # of an image's neighbours, as its copies
_DEFAULT_PICK = 100
_FEW_IMAGES = 200  # among so few, every proposed pair is compared
# How far two features lie from those of unrelated images towards being equal.
_MAY_BE_COPIES = 0.5
_NEAREST_MAY_BE_A_COPY = 0.3
_ARE_COPIES = 0.97  # where the pixels cannot decide


@dataclass(frozen=True)
class Curation:
    """The lists that are in `folder`, as the images' paths."""

    folder: Path
    duplicates: list[list[str]]
    leaks: list[tuple[str, str]]  # an image, and its copy in `val`
    outliers: list[str]
    pick: list[str]
    keep: list[str]

    def __fspath__(self) -> str:
        return str(self.folder)

    def __str__(self) -> str:
        lines = [
            f"Groups of near-duplicates: {len(self.duplicates)}, in duplicates.csv.",
            f"Images with a copy among the validation images: {len(self.leaks)}, in leaks.csv.",
            f"Outliers to look at: {len(self.outliers)}, in outliers.csv.",
            f"Images to label next: {len(self.pick)}, in pick.csv.",
            f"Images to train on: {len(self.keep)}, in keep.csv.",
            f"Report: {self.folder / runs.REPORT}",
        ]
        return "\n".join(line for line in lines if self.leaks or "leaks.csv" not in line)


def curate(
    model: Model,
    images: Places,
    out: Place,
    pick: int | None = None,
    val: Places | None = None,
    threshold: float | None = None,
    **options: Any,
) -> Curation:
    """List near-duplicates, outliers and the images to label next. No image is changed.

    Args:
        images: a collection, or the .npz that `embed` wrote with the same model.
        pick: how many images to list for labelling; by default a tenth, and at most 100.
        val: validation images. Their copies among `images` are reported, and are not kept.
        threshold: the correlation of edges from which two images are copies.
        options: those of `solo.knn`.
    """
    threshold = copies.THRESHOLD if threshold is None else threshold
    if not 0 < threshold <= 1:
        raise ConfigError(f"--threshold must be above 0 and at most 1, not {threshold}.")
    if pick is not None and pick < 1:
        raise ConfigError(f"--pick must be at least 1, not {pick}.")
    inputs = [model, *files.listed(images), *files.listed(val or [])]
    with outputs.folder(out, "solo curate", inputs=inputs) as output:
        source, feats, count, decoder = _embedded(model, images, val, options)
        cosines, places = search.nearest_others(feats, _NEIGHBOURS)
        groups, areas = _copies(source, _closeness(cosines, feats), places, decoder, threshold)
        groups = _with_crowds_joined(groups, source, feats, decoder, threshold)
        leaking = np.isin(groups[:count], groups[count:])
        keep = _one_of_each(groups[:count], areas[:count], ~leaking)
        distances = choosing.isolation(cosines, places, groups)[:count]
        unusual, deviations = choosing.outliers(distances)
        wanted = pick or min(max(len(keep) // 10, 1), _DEFAULT_PICK)
        if wanted > len(keep):
            log.warning(f"--pick is {wanted}, but there are only {len(keep)} different images.")
        found = page.Found(
            duplicates=_listed(groups, count),
            first_val=count,
            outliers=unusual,
            pick=choosing.typical(feats, keep, wanted),
            keep=keep,
        )
        curation = _write_lists(output, source, found, distances[unusual], deviations)
        page.write_report(output.draft, source, found, decoder)
    return curation


def _embedded(
    model: Model, images: Places, val: Places | None, options: dict[str, Any]
) -> tuple[Source, Tensor, int, Decoder]:
    """The readable images with those of `val` last, their unit features, and where `val` starts."""
    reading = ReadOptions.take_from(options)
    first, *others = files.listed(images)
    validation = validation_images(val, reading) if val else None
    source: Source
    if not others and embedding_files.holds_embeddings(first):
        stored = embedding_files.open_embeddings(first, model, options)
        extractor, feats = stored.extractor, stored.table()
        source = Files("", stored.paths)
        del stored
    else:
        whole = (
            open_images(images, "IMAGES", True, reading, [TRAIN])
            if val
            else all_images(images, reading)
        )
        search.library_for(len(whole) + len(validation or ()))  # before the features are computed
        extractor = Extractor(model, **options)
        readable, feats = extractor.table(whole, "IMAGES", np.arange(len(whole)))
        source = Subset(whole, readable)
    count = len(source)
    if count < 2:
        raise DataError("IMAGES must hold two readable images or more.")
    if validation:
        readable, more = extractor.table(validation, "--val", np.arange(len(validation)))
        source.targets = validation.targets = None
        source = Chain([source, Subset(validation, readable)])
        feats = torch.cat([feats, more])
    feats /= feats.norm(dim=1, keepdim=True).clamp(min=1e-12)
    return source, feats, count, extractor.pipeline.decoder


def _closeness(cosines: Tensor, feats: Tensor) -> np.ndarray:
    """Of the neighbours that are proposed as copies: 0 for unrelated images, and 1 for equal."""
    unrelated = min(float(feats.mean(0).square().sum()), 1 - 1e-4)  # the cosine of a random pair
    return ((cosines[:, :_PROPOSED] - unrelated) / (1 - unrelated)).numpy()


def _copies(
    source: Source, closeness: np.ndarray, places: Tensor, decoder: Decoder, threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each image's group, named by its first image, and its number of pixels where that is read."""
    are_proposed = (closeness > _MAY_BE_COPIES) | (len(source) <= _FEW_IMAGES)
    are_proposed[:, 0] |= closeness[:, 0] > _NEAREST_MAY_BE_A_COPY
    rows, columns = np.nonzero(are_proposed)
    pairs = np.sort(np.stack([rows, places.numpy()[rows, columns]], axis=1), axis=1)
    pairs, firsts = np.unique(pairs, axis=0, return_index=True)
    are_close = closeness[rows, columns][firsts] > _ARE_COPIES
    involved, positions = np.unique(pairs, return_inverse=True)
    positions = positions.reshape(-1, 2)
    small = copies.miniatures(source, involved, decoder)
    have_edges = small.pixels.flatten(1).any(1).numpy()[positions].all(1)
    are_copies = are_close & ~have_edges
    compared = torch.from_numpy(positions[have_edges])
    are_copies[have_edges] = copies.are_copies(small.pixels, compared, threshold).numpy()
    areas = np.zeros(len(source), np.int64)
    areas[involved] = small.areas
    return copies.grouped(len(source), pairs[are_copies]), areas


def _with_crowds_joined(
    groups: np.ndarray, source: Source, feats: Tensor, decoder: Decoder, threshold: float
) -> np.ndarray:
    """In a large group, an image's nearest are all of that group. So two large groups of one
    picture meet only when one image stands for each."""
    while True:
        firsts = np.flatnonzero(np.bincount(groups) > _PROPOSED)
        if len(firsts) < 2:
            return groups
        cosines, places = search.nearest_others(feats[firsts], _PROPOSED)
        closeness = _closeness(cosines, feats)
        joined, _ = _copies(Subset(source, firsts), closeness, places, decoder, threshold)
        if np.array_equal(firsts[joined], firsts):
            return groups
        renamed = np.arange(len(groups))
        renamed[firsts] = firsts[joined]
        groups = renamed[groups]


def _one_of_each(groups: np.ndarray, areas: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """The largest image of each group."""
    order = np.argsort(-areas, kind="stable")
    chosen = np.sort(order[np.unique(groups[order], return_index=True)[1]])
    return chosen[allowed[chosen]]


def _listed(groups: np.ndarray, count: int) -> list[np.ndarray]:
    """The groups of two or more that hold one of the first `count` images, the largest first."""
    members = np.flatnonzero((np.bincount(groups)[groups] > 1) & (groups < count))
    members = members[np.argsort(groups[members], kind="stable")]
    parts = np.split(members, np.flatnonzero(np.diff(groups[members])) + 1)
    return sorted((part for part in parts if len(part)), key=len, reverse=True)


def _write_lists(
    output: outputs.Output,
    source: Source,
    found: page.Found,
    distances: np.ndarray,
    deviations: np.ndarray,
) -> Curation:
    def names(indexes: np.ndarray) -> list[str]:
        return list(map(source.name, indexes.tolist()))

    folder = output.draft
    curation = Curation(
        output.path,
        duplicates=list(map(names, found.duplicates)),
        leaks=[
            (name, source.name(int(group[-1])))
            for group in found.leaking
            for name in names(group[group < found.first_val])
        ],
        outliers=names(found.outliers),
        pick=names(found.pick),
        keep=names(found.keep),
    )
    numbered = [(n, path) for n, group in enumerate(curation.duplicates, 1) for path in group]
    files.write_csv(folder / "duplicates.csv", [("group", "path"), *numbered])
    files.write_csv(folder / "leaks.csv", [("path", "val_path"), *curation.leaks])
    scores = (np.round(values.astype(float), 4).tolist() for values in (distances, deviations))
    unusual = zip(curation.outliers, *scores, strict=True)
    files.write_csv(folder / "outliers.csv", [("path", "distance", "deviations"), *unusual])
    files.write_csv(folder / "pick.csv", [("path",), *zip(curation.pick)])
    columns = {"path": curation.keep}
    if source.labelled:
        columns["label"] = np.array([*source.classes, ""], object)[
            source.labels[found.keep]
        ].tolist()
    files.write_csv(folder / "keep.csv", [list(columns), *zip(*columns.values(), strict=True)])
    if curation.keep and not os.path.isfile(curation.keep[0]):
        log.warning("These images are no files of their own, so keep.csv cannot be trained on.")
    return curation
