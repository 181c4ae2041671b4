"""`solo knn`."""

from typing import Any

import numpy as np
import torch

from solo.backbones.store import Model
from solo.batch import NO_LABEL
from solo.data.dataset import match_classes
from solo.data.sources.identity import warn_of_overlap
from solo.data.sources.labels import explain_targets
from solo.data.sources.options import ReadOptions
from solo.data.sources.unused import refuse_unused
from solo.errors import ConfigError, DataError
from solo.eval.knn import knn_accuracy
from solo.files import Places
from solo.tools.features import Extractor
from solo.tools.inputs import training_images, validation_images


def knn(
    model: Model, train: Places, val: Places, k: int = 20, temperature: float = 0.07, **options: Any
) -> dict[str, Any]:
    """The weighted kNN accuracy of the DINO paper, in percent: `acc1` and `acc5`.

    `options` are the command's flags, with underscores: those for running the model (`device`,
    `size`, `fit`, ...), for reading the images (`root`, `split`, ...) and of `load_backbone`.
    """
    if k < 1:
        raise ConfigError(f"--k must be at least 1, not {k}.")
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
    refuse_unused(reading, *sources.values())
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
    settings = {"k": k, "temperature": temperature, "input": extractor.input.as_json()}
    return {"acc1": top1, "acc5": top5, **settings, **counts}
