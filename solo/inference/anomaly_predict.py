"""`solo predict` with a PREDICTOR of anomalies: a table of scores, and heat maps."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from solo import outputs, progress, storage
from solo.backbones.store import Model
from solo.data.sources.base import Source
from solo.data.sources.list_writer import list_rows
from solo.data.sources.text import Coded
from solo.errors import ConfigError
from solo.inference import anomaly
from solo.inference.anomaly_maps import heat_map
from solo.inference.features import Extractor
from solo.serialization import write_csv
from solo.storage import Place
from solo.terminal import printable

_COMMAND = "solo predict"
_LONGEST_NAME = 200  # bytes


def predict_anomalies(
    model: Model, source: Source, out: Place, inputs: list[Place], options: dict[str, Any]
) -> Path:
    """Write the table `out`, as NAME.csv, and the folder NAME_heatmaps beside it.

    Args:
        inputs: the places that the command reads.
        options: those of `Extractor`.
    """
    _check(options, out)
    table = storage.as_path(out)
    folder = table.with_name(f"{table.stem}_heatmaps")
    _refuse_among_images(folder, inputs)
    extractor = Extractor(model, **options, shares_value_range=False)
    network, grid, spec = anomaly.read_anomaly_predictor(model, extractor.net, extractor.spec)
    names = _file_names(source)
    found, scores = [], []
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(outputs.file(out, _COMMAND, inputs=inputs))
        maps = stack.enter_context(outputs.folder(folder, _COMMAND, inputs=inputs))
        extractor = anomaly.running(extractor, network)
        for batch in extractor.batches(source, "IMAGES"):
            found += batch.indexes.tolist()
            scores += anomaly.image_scores(batch.pooled).tolist()
            for index, patch_scores in zip(batch.indexes.tolist(), batch.pooled, strict=True):
                shape = source.read(index, extractor.pipeline.decoder).shape
                heat_map(patch_scores.view(grid), shape, spec).save(maps.draft / names[index])
        are_defective = np.array(scores) > spec.threshold
        columns = {
            "score": np.round(scores, 6),
            "heat_map": np.array([f"{folder.name}/{names[index]}" for index in found]),
        }
        labels = Coded(are_defective.astype(np.int32), anomaly.LABELS)
        write_csv(output.draft, list_rows(source, found, labels=labels, extra=columns))
    progress.note(
        f"{are_defective.sum():,} of {len(found):,} images score above the threshold of "
        f"{spec.threshold:.4g}. Heat maps: {printable(str(maps.path))}"
    )
    return output.path


def _check(options: dict[str, Any], out: Place) -> None:
    anomaly.check_whole_image(options.get("fit"), options.get("tile_size"))
    for name in ("size", "layer", "resizer"):
        if options.get(name) is not None:
            raise ConfigError(
                f"This predictor's bank and threshold hold only for the {name} that they were made "
                f"with. Leave out --{name}."
            )
    if storage.as_path(out).suffix.lower() != ".csv":
        raise ConfigError(
            f"--out must end in .csv for a predictor of anomalies, not {out}. The heat maps go "
            "into a folder beside it."
        )


def _refuse_among_images(folder: Path, inputs: list[Place]) -> None:
    above = storage.as_path(storage.absolute(folder)).parents
    for given in inputs[1:]:  # the first is the predictor
        if storage.as_path(storage.absolute(given)) in above:
            raise ConfigError(
                f"--out would put the heat maps into {given}, where the next command would take "
                "them for images. Name a file outside that folder."
            )


def _file_names(source: Source) -> list[str]:
    """The images' own names, with as many of their folders as tell them apart, or else numbers."""
    paths = [os.path.splitext(source.name(index))[0].split("/") for index in range(len(source))]
    for depth in range(1, max(map(len, paths)) + 1):
        names = [re.sub(r'^\.|[\\:*?"<>|\x00-\x1f]', "_", "_".join(p[-depth:])) for p in paths]
        are_usable = all(0 < len(os.fsencode(name)) <= _LONGEST_NAME for name in names)
        if are_usable and len({name.casefold() for name in names}) == len(names):
            return [f"{name}.png" for name in names]
    return [f"{index:06}.png" for index in range(len(source))]
