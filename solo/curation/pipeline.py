"""`solo curate`."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solo import outputs, run_files
from solo.backbones.store import Model
from solo.curation import copies, deduplication, page, search, selection
from solo.curation.duplicates import find_duplicates
from solo.curation.miniatures import Miniatures
from solo.data.inputs import Images, open_any, places_of, validation_images
from solo.data.sources.base import Chain, Source, Subset
from solo.data.sources.list_writer import write_list
from solo.data.sources.options import ReadOptions
from solo.data.sources.splits import ALL, TRAIN
from solo.errors import ConfigError, DataError, log
from solo.inference.devices import takes_devices
from solo.inference.embedding_files import embedded_images, stored_table
from solo.inference.features import Extractor
from solo.serialization import write_csv
from solo.storage import Place

_NEIGHBOURS = 10
_DEFAULT_PICK = 100


@dataclass(frozen=True)
class Curation:
    """The lists that are in `folder`, as the images' paths."""

    folder: Path
    duplicates: list[list[str]]
    leaks: list[tuple[str, str]]  # an image, and its copy among the validation or test images
    outliers: list[str]
    pick: list[str]
    keep: list[str]
    held_out: int = 0  # how many of `keep` are in a validation or test split

    def __fspath__(self) -> str:
        return str(self.folder)

    def __str__(self) -> str:
        beside = f", beside {self.held_out} for validation and testing" if self.held_out else ""
        lines = [
            f"Groups of near-duplicates: {len(self.duplicates)}, in duplicates.csv.",
            f"Images with a copy among the validation images: {len(self.leaks)}, in leaks.csv.",
            f"Outliers to look at: {len(self.outliers)}, in outliers.csv.",
            f"Images to label next: {len(self.pick)}, in pick.csv.",
            f"Images to train on: {len(self.keep) - self.held_out}, in keep.csv{beside}.",
            f"Report: {self.folder / run_files.REPORT}",
            "Next: look through the report, train on keep.csv, and label pick.csv first.",
        ]
        return "\n".join(line for line in lines if self.leaks or "leaks.csv" not in line)


@takes_devices
def curate(
    model: Model,
    images: Images,
    out: Place,
    pick: int | None = None,
    val: Images | None = None,
    threshold: float | None = None,
    **options: Any,
) -> Curation:
    """List near-duplicates, outliers and the images to label next. No image is changed.

    Args:
        model: a MODEL. Its features propose copies, and find the outliers and the pick.
        images: a collection, a torch Dataset, or what `embed` wrote with the same model.
        out: the folder for the lists and the report.
        pick: how many images to list for labelling; by default a tenth, and at most 100.
        val: validation images. Their copies among `images` are reported, and are not kept.
        threshold: the correlation of edges from which two images may be copies.
        options: those of `solo.knn`, such as `size`, `device` and `label_column`.

    Returns:
        The images' paths in `duplicates`, `leaks`, `outliers`, `pick` and `keep`. Each list is also
        a CSV file in `out`, beside report.html.

    Example:
        curation = solo.curate("timm/resnet18.a1_in1k", "photos", "curated", val="val")
        for image, copy in curation.leaks:
            print(f"{image} is also the validation image {copy}")
        solo.pretrain("adapt", ["data.train_path=curated/keep.csv"])
    """
    threshold = copies.THRESHOLD if threshold is None else threshold
    if not 0 < threshold <= 1:
        raise ConfigError(f"--threshold must be above 0 and at most 1, not {threshold}.")
    if pick is not None and pick < 1:
        raise ConfigError(f"--pick must be at least 1, not {pick}.")
    inputs = [model, *places_of(images), *places_of(val)]
    with outputs.folder(out, "solo curate", inputs=inputs) as output:
        source, both, feats, extractor = _embedded(model, images, val, options)
        count = len(source)
        decoder, device = extractor.pipeline.decoder, extractor.device
        neighbours = search.nearest_others(feats, _NEIGHBOURS, device)
        with tempfile.TemporaryFile(dir=output.draft) as spool:
            small = Miniatures(both, decoder, spool)
            duplicates = find_duplicates(small, feats, neighbours, threshold, device)
            del small
        is_held_out = np.concatenate(
            [deduplication.held_out(source), np.ones(len(both) - count, bool)]
        )
        leaks = deduplication.leaks(duplicates, is_held_out)
        keep = deduplication.kept(source, duplicates, is_held_out, leaks[:, 0])
        train = keep[~is_held_out[keep]]
        distances = selection.isolation(*neighbours, duplicates.groups)[:count]
        unusual, deviations = selection.outliers(distances)
        wanted = pick or min(max(len(train) // 10, 1), _DEFAULT_PICK)
        if wanted > len(train):
            log.warning(f"--pick is {wanted}, but there are only {len(train)} different images.")
        found = page.Found(
            count=count,
            is_held_out=is_held_out,
            duplicates=_listed(duplicates.groups, count),
            leaks=leaks,
            outliers=unusual,
            pick=selection.typical(feats, train, wanted),
            keep=keep,
        )
        del feats
        curation = _with_names(found, both, output.path)
        _write_findings(output.draft, curation, distances[unusual], deviations)
        write_list(output.draft / "pick.csv", source, found.pick, to_label=True)
        write_list(output.draft / "keep.csv", source, found.keep)
        page.write_report(output.draft, both, found, decoder)
    return curation


def _embedded(
    model: Model, images: Images, val: Images | None, options: dict[str, Any]
) -> tuple[Source, Source, Tensor, Extractor]:
    """The readable images, the same followed by those of `val`, and the unit features of all."""
    reading = ReadOptions.take_from(options)
    extractor = None
    if stored := embedded_images(images, "IMAGES", model, options):
        images, extractor = stored, stored.embeddings.extractor
    if stored := embedded_images(val, "--val", extractor or model, options):
        val, extractor = stored, stored.embeddings.extractor
    validation = validation_images(val, reading) if val else None
    whole = open_any(images, "IMAGES", reading, [TRAIN if validation else ALL])
    extractor = extractor or Extractor(model, **options)
    # Before the features are computed.
    search.library_for(len(whole) + len(validation or ()), extractor.device)
    readable, feats = stored_table(whole, extractor) or extractor.table(whole, "IMAGES")
    source = Subset(whole, readable)
    if len(source) < 2:
        raise DataError("IMAGES must hold two readable images or more.")
    both: Source = source
    if validation:
        readable, more = stored_table(validation, extractor) or extractor.table(validation, "--val")
        parts = [Subset(source, np.arange(len(source))), Subset(validation, readable)]
        for part in parts:
            part.targets = None  # theirs may be of two kinds
        both = Chain(parts)
        feats = torch.cat([feats, more])
    feats /= feats.norm(dim=1, keepdim=True).clamp(min=1e-12)
    return source, both, feats, extractor


def _listed(groups: np.ndarray, count: int) -> list[np.ndarray]:
    """The groups of two or more that hold one of the first `count` images, the largest first."""
    members = np.flatnonzero(np.bincount(groups)[groups] > 1)
    members = members[np.argsort(groups[members], kind="stable")]
    parts = np.split(members, np.flatnonzero(np.diff(groups[members])) + 1)
    listed = (part for part in parts if len(part) and part[0] < count)
    return sorted(listed, key=lambda part: (-len(part), part[0]))


def _with_names(found: page.Found, source: Source, folder: Path) -> Curation:
    def names(indexes: np.ndarray) -> list[str]:
        return list(map(source.name, indexes.tolist()))

    return Curation(
        folder,
        duplicates=list(map(names, found.duplicates)),
        leaks=list(zip(*map(names, found.leaks.T), strict=True)),
        outliers=names(found.outliers),
        pick=names(found.pick),
        keep=names(found.keep),
        held_out=int(found.is_held_out[found.keep].sum()),
    )


def _write_findings(
    folder: Path, curation: Curation, distances: np.ndarray, deviations: np.ndarray
) -> None:
    numbered = [(n, path) for n, group in enumerate(curation.duplicates, 1) for path in group]
    write_csv(folder / "duplicates.csv", [("group", "path"), *numbered])
    write_csv(folder / "leaks.csv", [("path", "val_path"), *curation.leaks])
    scores = (np.round(values.astype(float), 4).tolist() for values in (distances, deviations))
    unusual = zip(curation.outliers, *scores, strict=True)
    write_csv(folder / "outliers.csv", [("path", "distance", "deviations"), *unusual])
