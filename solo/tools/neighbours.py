"""`solo knn` and `solo search`."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from solo.backbones.store import Model
from solo.batch import NO_LABEL
from solo.data.dataset import match_classes
from solo.data.sources.locate import holds_splits, open_images
from solo.errors import ConfigError, DataError
from solo.eval.knn import knn_accuracy
from solo.files import Place, Places, listed
from solo.tools.embedding import model_fingerprint, read_embeddings
from solo.tools.features import Extractor


class Match(NamedTuple):
    path: str
    similarity: float  # the cosine


def knn(
    model: Model, train: Places, val: Places, k: int = 20, temperature: float = 0.07, **options: Any
) -> dict[str, Any]:
    """The weighted kNN accuracy of the DINO paper, in percent: `acc1` and `acc5`.

    `options` are `device`, `batch_size`, `workers`, `size`, `precision` and those of
    `load_backbone`.
    """
    _check_k(k)
    if not 0 < temperature < float("inf"):
        raise ConfigError(f"--temperature must be above 0, not {temperature}.")
    sources = {
        key: open_images(paths, key, in_order=True)
        for key, paths in (("--train", train), ("--val", val))
    }
    for key, source in sources.items():
        if not source.labelled or holds_splits(source):
            raise DataError(f"{key} must hold one folder for each class, or a list with labels.")
    match_classes(sources["--val"], sources["--train"], "--val", "--train")
    extractor, tables = Extractor(model, **options), []
    for key, source in sources.items():
        found, feats = extractor.table(source, key, np.flatnonzero(source.labels != NO_LABEL))
        tables.append((feats, torch.from_numpy(source.labels[found]).long()))
    bank, queries = tables[0], [tensor.to(extractor.device) for tensor in tables[1]]
    top1, top5 = knn_accuracy(bank[0], bank[1], queries[0], queries[1], k, temperature)
    counts = {"train_images": len(bank[0]), "val_images": len(queries[0])}
    return {"acc1": top1, "acc5": top5, "k": k, "temperature": temperature, **counts}


def search(model: Model, images: Places, query: Place, k: int = 10, **options: Any) -> list[Match]:
    """The `k` images nearest to `query`, the nearest first. `images` may be the .npz that `embed`
    wrote with the same model. `options` are those of `knn`."""
    _check_k(k)
    if not os.path.isfile(query) or len(wanted := open_images(query, "--query")) != 1:
        raise DataError(f"--query: {query} is not an image file.")
    extractor = Extractor(model, **options)
    target = F.normalize(extractor.table(wanted, "--query", np.arange(1))[1], dim=1)[0]
    best: list[Match] = []
    for names, feats in _candidates(extractor, images):
        scores, places = (F.normalize(feats, dim=1) @ target).sort(descending=True, stable=True)
        best += map(Match, [names[i] for i in places[:k].tolist()], scores[:k].tolist())
        best = sorted(best, key=lambda match: -match.similarity)[:k]
    return best


def _candidates(extractor: Extractor, images: Places) -> Iterator[tuple[list[str], Tensor]]:
    first, *others = listed(images)
    if not others and os.fspath(first).lower().endswith(".npz"):
        yield read_embeddings(first, model_fingerprint(extractor))
        return
    source = open_images(images, "IMAGES", in_order=True)
    for indexes, feats, _ in extractor.batches(source, "IMAGES"):
        yield list(map(source.name, indexes.tolist())), feats


def _check_k(k: int) -> None:
    if k < 1:
        raise ConfigError(f"--k must be at least 1, not {k}.")
