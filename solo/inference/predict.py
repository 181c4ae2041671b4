"""`solo predict`: a PREDICTOR's answers for new images."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from solo import outputs as writer
from solo import progress, storage
from solo.backbones.store import Model
from solo.data.inputs import Images, all_images, places_of
from solo.data.sources.base import Source, Subset
from solo.data.sources.list_format import escaped
from solo.data.sources.list_writer import NewLabels, are_files, list_rows
from solo.data.sources.options import ReadOptions
from solo.data.sources.targets import MultiLabels, Numbers
from solo.data.sources.text import Coded
from solo.errors import ConfigError, DataError
from solo.inference.anomaly import finds_anomalies
from solo.inference.anomaly_predict import predict_anomalies
from solo.inference.answers import OpenPredictor, open_predictor, predictor_folder
from solo.inference.dense import LEAST_CONFIDENCE, Detections
from solo.inference.devices import takes_devices
from solo.inference.predictor import Outputs
from solo.serialization import write_csv
from solo.storage import Place

_COLUMNS = ["path", "label", "confidence"]
_CORNERS = ["xmin", "ymin", "xmax", "ymax"]
_SOFTWARE = "solo predict"
_PIXELS_AT_A_TIME = 1 << 20  # of a mask that gets its values


@takes_devices
def predict(
    predictor: Model,
    images: Images,
    out: Place,
    *,
    min_confidence: float | None = None,
    scale: float | None = None,
    probabilities: bool = False,
    **options: Any,
) -> Path:
    """Apply a run of `solo.finetune` or `solo.linear`, or `DIR/best` of `solo.evaluate`, to images.

    Unreadable images are left out, with a warning.

    Args:
        predictor: one of those folders, or its export for timm or transformers.
        images: any collection of images, or a torch Dataset.
        out: a CSV file, which gets `path`, `label`, `confidence` and `p_CLASS` for each class, and
            reads back as a collection. Boxes get a row each, with `xmin`, `ymin`, `xmax` and
            `ymax`. Anomalies get a `score`, and heat maps in the folder NAME_heatmaps beside it.
            For segmentation, a folder with a mask for each image.
        min_confidence: for boxes, in place of the threshold that the run chose. 0 gives all that
            mAP counts.
        scale: for a fine-tuned run's masks, the factor by which an image is resized before it is
            cut into tiles; by default, as in training.
        probabilities: beside each mask, write STEM.npy with (H, W, classes) probabilities.
        options: those of `solo.knn`, but for `layer`.

    Returns:
        The path of `out`.

    Example:
        solo.predict("compared/best", "photos", "predictions.csv")
    """
    reading = ReadOptions.take_from(options).with_label_type("none")
    inputs = [predictor, *places_of(images)]
    if finds_anomalies(folder := predictor_folder(predictor)):
        if probabilities or (min_confidence, scale) != (None, None):
            raise ConfigError(
                f"{predictor} finds anomalies, so leave out --min-confidence, --scale and "
                "--probabilities."
            )
        return predict_anomalies(folder, all_images(images, reading), out, inputs, options)
    opened = open_predictor(predictor, scale=scale, min_confidence=min_confidence, **options)
    task = opened.outputs.task
    if task == "segmentation":
        if Path(out).suffix.lower() in (".csv", ".png") and not storage.is_folder(out):
            raise ConfigError(f"--out must be a folder for a predictor of masks, not {out}.")
        return _write_masks(opened, all_images(images, reading), out, inputs, probabilities)
    if probabilities:
        raise ConfigError(
            "--probabilities is for masks. A table has all that there are without it."
        )
    if Path(out).suffix.lower() != ".csv":
        raise ConfigError(f"--out must end in .csv for a predictor of {task}, not {out}.")
    source = all_images(images, reading)
    with writer.file(out, _SOFTWARE, inputs=inputs) as output:
        write_csv(output.draft, (_box_rows if task == "detection" else _rows)(opened, source))
    return output.path


def _rows(opened: OpenPredictor, source: Source) -> Iterator[list[Any]]:
    """A list that reads back as the images with their predicted labels."""
    indexes: list[int] = []
    logits = np.empty((len(source), len(opened.outputs.names)))
    for index, answer in opened.answers(source, "IMAGES"):
        logits[len(indexes)] = answer
        indexes.append(index)
    labels, extra = _answers(torch.from_numpy(logits[: len(indexes)]), opened.outputs)
    rows = iter(list_rows(source, indexes, labels=labels, extra=extra))
    header = next(rows)
    first = [header.index(name) for name in _COLUMNS if name in header]
    order = first + [column for column in range(len(header)) if column not in first]
    return ([row[column] for column in order] for row in itertools.chain([header], rows))


def _answers(logits: Tensor, outputs: Outputs) -> tuple[NewLabels, dict[str, np.ndarray]]:
    """Each image's label, and the further columns."""
    names = outputs.names
    headers = [f"{name} (output)" if name in _COLUMNS else name for name in names]
    if outputs.task == "classes":
        chances = logits.softmax(1).numpy().round(6)
        each = {f"p_{name}": column for name, column in zip(names, chances.T, strict=True)}
        return Coded(logits.argmax(1).numpy(), names), {"confidence": chances.max(1), **each}
    if outputs.task == "multilabel":
        chances = logits.sigmoid().numpy().round(6)
        least_sure = np.maximum(chances, 1 - chances).min(1).round(6)
        present = MultiLabels(names, (logits > 0).numpy().astype(np.int8))
        each = dict(zip(headers, chances.T, strict=True))
        # A label that is itself called p_NAME gives way, so that such a column means one thing.
        prefixed = {f"p_{name}": column for name, column in zip(names, chances.T, strict=True)}
        each = {f"{h} (output)" if h in prefixed else h: column for h, column in each.items()}
        return present, {"confidence": least_sure, **each, **prefixed}
    values = logits.float().numpy()
    first = values[:, 0].astype(str).astype(np.float64)  # with the digits of its own column
    return Numbers(headers, values), {"label": first, "confidence": np.full(len(values), "")}


def _box_rows(opened: OpenPredictor, source: Source) -> Iterator[list[Any]]:
    """A row for each box, the most confident of an image first."""
    names, threshold = opened.outputs.names, opened.outputs.threshold or 0.0
    source = _each_once(source)
    yield [*_COLUMNS, *_CORNERS, *(f"p_{name}" for name in names)]
    boxes = images = empty = 0
    for index, answer in opened.answers(source, "IMAGES"):
        found = cast(Detections, answer)
        kept = np.flatnonzero(found.confidences >= np.float32(threshold))
        path = escaped(source.name(index))
        for row in kept.tolist():
            number = found.classes[row]
            corners = found.corners[row].round(3).tolist()
            chances = found.chances[row].astype(np.float64).round(6).tolist()
            yield [path, escaped(names[number]), chances[number], *corners, *chances]
        boxes, images, empty = boxes + len(kept), images + 1, empty + (not len(kept))
    least = "all that mAP counts"
    if threshold > LEAST_CONFIDENCE:
        least = f"those with a confidence of {threshold:.3g} or more (--min-confidence)"
    progress.note(
        f"{boxes:,} boxes: {least}. {empty:,} of the {images:,} images have none, and get no row."
    )


def _each_once(source: Source) -> Source:
    """Without the repeats of a file, which a table with a row for each box has."""
    if not are_files(source):  # then two images may have one name
        return source
    firsts: dict[str, int] = {}
    for index in range(len(source)):
        firsts.setdefault(source.name(index), index)
    return source if len(firsts) == len(source) else Subset(source, np.array([*firsts.values()]))


def _write_masks(
    opened: OpenPredictor, source: Source, out: Place, inputs: list[Place], probabilities: bool
) -> Path:
    source = _each_once(source)
    stems = _stems(source)
    values = opened.outputs.mask_table()
    if values.dtype.kind != "u":
        raise DataError(
            "A PNG mask cannot hold this predictor's values, which must be 0 to 65,535."
        )
    marked = PngInfo()
    marked.add_text("Software", _SOFTWARE)
    names = [stem + suffix for suffix in (".png", ".npy")[: 1 + probabilities] for stem in stems]
    with writer.folder(out, _SOFTWARE, inputs=inputs, adding=names) as output:
        draft = output.draft.absolute()
        file_of = (lambda index: draft / f"{stems[index]}.npy") if probabilities else None
        for index, mask in opened.answers(source, "IMAGES", file_of):
            _picture(cast(np.ndarray, mask), values).save(
                draft / names[index], "PNG", pnginfo=marked
            )
    return output.path


def _picture(mask: np.ndarray, values: np.ndarray) -> Image.Image:
    """`values[mask]`, a strip at a time, since Pillow would hold a second copy of colours."""
    height, width = mask.shape
    picture = Image.new(Image.fromarray(values[mask[:1, :1]]).mode, (width, height))
    lines = max(_PIXELS_AT_A_TIME // width, 1)
    for top in range(0, height, lines):
        picture.paste(Image.fromarray(values[mask[top : top + lines]]), (0, top))
    return picture


def _stems(source: Source) -> list[str]:
    owners: dict[str, str] = {}
    stems = []
    for name in map(source.name, range(len(source))):
        stem = os.path.splitext(os.path.basename(name))[0]
        if owners.setdefault(stem, name) != name:
            raise DataError(
                f"{owners[stem]} and {name} would both get the mask {stem}.png. Predict them in "
                "separate commands."
            )
        stems.append(stem)
    return stems
