"""`solo knn` and `solo search`."""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from solo.backbones.store import Model
from solo.batch import NO_LABEL
from solo.data.dataset import match_classes
from solo.data.sources.folders import is_image, one_image
from solo.data.sources.identity import warn_of_overlap
from solo.data.sources.labels import explain_targets
from solo.data.sources.options import ReadOptions
from solo.errors import ConfigError, DataError
from solo.eval.knn import knn_accuracy
from solo.files import Place, Places, listed
from solo.tools.embedding import (
    holds_embeddings,
    model_fingerprint,
    read_embeddings,
    stored_value_range,
)
from solo.tools.features import Extractor
from solo.tools.inputs import all_images, training_images, validation_images


class Match(NamedTuple):
    path: str
    similarity: float  # the cosine


def knn(
    model: Model, train: Places, val: Places, k: int = 20, temperature: float = 0.07, **options: Any
) -> dict[str, Any]:
    """The weighted kNN accuracy of the DINO paper, in percent: `acc1` and `acc5`.

    `options` are the command's flags, with underscores: those for running the model (`device`,
    `size`, `fit`, ...), for reading the images (`root`, `split`, ...) and of `load_backbone`.
    """
    _check_k(k)
    if not 0 < temperature < float("inf"):
        raise ConfigError(f"--temperature must be above 0, not {temperature}.")
    reading = ReadOptions.take_from(options)
    sources = {"--train": training_images(train, reading), "--val": validation_images(val, reading)}
    for key, source in sources.items():
        if not source.labelled:
            raise DataError(
                explain_targets(source, key)
                or f"{key} must hold one folder for each class, or be a table with labels."
            )
    match_classes(sources["--val"], sources["--train"], "--val", "--train")
    warn_of_overlap(sources["--train"], sources["--val"], "--train", "--val")
    extractor = Extractor(model, **options)
    tables = []
    for key, source in sources.items():
        found, feats = extractor.table(source, key, np.flatnonzero(source.labels != NO_LABEL))
        tables.append((feats, torch.from_numpy(source.labels[found]).long()))
    bank = tables[0]
    queries = [tensor.to(extractor.device) for tensor in tables[1]]
    top1, top5 = knn_accuracy(bank[0], bank[1], queries[0], queries[1], k, temperature)
    counts = {"train_images": len(bank[0]), "val_images": len(queries[0])}
    return {"acc1": top1, "acc5": top5, "k": k, "temperature": temperature, **counts}


def search(model: Model, images: Places, query: Place, k: int = 10, **options: Any) -> list[Match]:
    """The `k` images nearest to `query`, the nearest first. `images` may be the .npz that `embed`
    wrote with the same model. `options` are those of `knn`."""
    _check_k(k)
    if not os.path.isfile(query) or not is_image(os.fspath(query)):
        raise DataError(f"--query: {query} is not an image file.")
    reading = ReadOptions.take_from(options)
    first, *others = listed(images)
    candidates: Iterable[tuple[list[str], Tensor]]
    if not others and os.fspath(first).lower().endswith(".npz") and holds_embeddings(first):
        options["value_range"] = options.get("value_range") or stored_value_range(first)
        extractor = Extractor(model, **options)
        candidates = [read_embeddings(first, model_fingerprint(extractor))]
    else:
        source = all_images(images, reading)
        extractor = Extractor(model, **options)
        extractor.look_at(source, "IMAGES")  # one query says too little about the value range
        batches = extractor.batches(source, "IMAGES")
        candidates = (([*map(source.name, b.indexes.tolist())], b.pooled) for b in batches)
    target = F.normalize(extractor.table(one_image(query), "--query", np.arange(1))[1], dim=1)[0]
    best: list[Match] = []
    for names, feats in candidates:
        scores, places = (F.normalize(feats, dim=1) @ target).sort(descending=True, stable=True)
        best += map(Match, [names[i] for i in places[:k].tolist()], scores[:k].tolist())
        best = sorted(best, key=lambda match: -match.similarity)[:k]
    return best


def _check_k(k: int) -> None:
    if k < 1:
        raise ConfigError(f"--k must be at least 1, not {k}.")
