"""`solo export`: a backbone in another tool's format, read back and compared before it appears."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from solo import outputs, storage
from solo.backbones.spec import BackboneSpec, Hints, Network, is_own
from solo.backbones.store import Model, network_of, read_model
from solo.config.schema import FINETUNE, LINEAR
from solo.data.provenance import trained_on
from solo.errors import ConfigError, DataError, TrainingError, did_you_mean
from solo.exports import formats, heads
from solo.exports.anomaly import anomalies_to_onnx, check_anomaly_export
from solo.exports.equivalence import values_in_words
from solo.exports.for_onnx import to_onnx
from solo.exports.model_card import without_places, write_model_card
from solo.inference.anomaly import finds_anomalies
from solo.inference.answers import predictor_folder
from solo.inference.model_input import ModelInput, with_input
from solo.inference.predictor import read_predictor, refuse_unfinished
from solo.storage import Place

TOLERANCE = 1e-3  # of the features' largest value; other runtimes round in other places


@dataclass(frozen=True)
class Export:
    path: Path
    spec: BackboneSpec
    network: Network | None  # None if the method has only one
    difference: float  # between what was read back and the source, as a share of its largest value
    advice: str
    is_tiled: bool = False  # `spec` then describes a tile, and the advice says the rest

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        spec = self.spec
        whose = f"the {self.network}'s " if self.network else ""
        lines = [
            f"Wrote {whose}{spec.architecture} to {self.path}. Read back, it differs by "
            f"{self.difference:.1e}.",
            f"Input: {ModelInput.of(replace(spec, value_range=None))}, resized bicubically with "
            f"antialiasing, {values_in_words(spec)}, normalised with mean {spec.mean} and std "
            f"{spec.std}.",
        ]
        if self.is_tiled:
            del lines[1]
        elif spec.fit == "tiles":
            lines.append("An image's output is the mean over its tiles.")
        return "\n".join([*lines, self.advice])


def export(
    model: Model,
    format: str,
    out: Place,
    *,
    network: Network | None = None,
    backbone: str | nn.Module | None = None,
    method: str | None = None,
    fit: str | None = None,
    tile_size: int | None = None,
    preprocess: bool = False,
    min_confidence: float | None = None,
    scale: float | None = None,
    **kwargs: Any,
) -> Export:
    """Write a backbone for another tool, with a description of its input.

    A PREDICTOR keeps its head and the names of its classes. The ONNX graph of a fine-tuned run's
    masks or boxes, or of anomalies, always goes from an image's pixels to `solo.predict`'s answer.

    Args:
        model: a run, a checkpoint, an export or a hub name.
        format: `timm`, `transformers`, `onnx`, `torchvision`, `detectron2` or `state_dict`.
        out: a folder for timm and transformers, and else a file.
        network: `student` or `teacher`; by default, the one that the run validated.
        fit, tile_size: what it is to see of an image; by default, what the model sees in solo.
        preprocess: for ONNX. The graph then takes the pixels of one image of any size.
        min_confidence, scale: as for `solo.predict`. They become a part of the graph.
        backbone, method, kwargs: as for `load_backbone`.

    Returns:
        The export's `path`, its `spec`, and `advice` on how to load it. `str()` of it says all.

    Example:
        print(solo.export("runs/dino", "onnx", "model.onnx", preprocess=True))
    """
    if format not in formats.WRITERS:
        raise ConfigError(
            f"--format must be one of {', '.join(formats.WRITERS)}, not {format!r}."
            f"{did_you_mean(format, formats.WRITERS)}"
        )
    if preprocess and format != "onnx":
        raise ConfigError(f"--preprocess needs --format onnx, since {format} holds only weights.")
    model = predictor_folder(model)
    if is_for_anomalies := finds_anomalies(model):
        check_anomaly_export(format, fit, tile_size)
    predictor = read_predictor(model, backbone=backbone)
    if predictor:
        predictor = replace(predictor, outputs=predictor.outputs.adjusted(scale, min_confidence))
    elif (min_confidence, scale) != (None, None):
        raise ConfigError(
            f"{model} predicts no masks or boxes: leave out --scale and --min-confidence."
        )
    if predictor and predictor.network and format != "onnx":
        raise ConfigError(
            f"--format {format} cannot express this run's head for {predictor.outputs.task}. Use "
            f"--format onnx. For the backbone alone, export {storage.join(model, 'backbone')}."
        )
    stored = read_model(model, Hints.of(method, backbone, kwargs, network))
    note = "" if predictor or is_for_anomalies else _note_on_head(model, stored.method)
    # A run from before `momentum.network` exports the network that its method's paper releases.
    if not network and not stored.is_result and stored.released != stored.network:
        note = f"\nOther commands take its {stored.network}, unless you add --{stored.released}."
        try:
            stored = read_model(model, Hints.of(method, backbone, kwargs, stored.released))
        except DataError as error:
            raise DataError(f"{error} Add --student to export those that it holds.") from None
    options: dict[str, Any] = {"fit": fit, "tile_size": tile_size}
    if predictor:
        options = predictor.outputs.input_options(options)
    spec = with_input(stored.spec, **options)
    spec = replace(spec, crop_pct=ModelInput.of(spec).crop_pct)  # no reader should crop in vain
    stored = stored._replace(spec=spec, released=stored.network)  # the export holds no other
    if format in formats.FOLDERS:
        stored = formats.with_timms_name(stored)
    seen = trained_on(model)
    if format in formats.STATE_DICTS:
        stored = stored._replace(trained_on=seen.as_text())
    # A state dict needs none of the user's code.
    needs_net = format != "state_dict" or not is_own(stored.spec.architecture)
    target = outputs.folder if format in formats.FOLDERS else outputs.file
    with target(out, f"solo export --format {format}", inputs=[model]) as output:
        net = network_of(stored, model) if needs_net else nn.Identity()
        if format in formats.FOLDERS:
            stored = stored._replace(spec=without_places(stored.spec))
        path = output.draft
        if is_for_anomalies:
            difference, advice = anomalies_to_onnx(net, stored, model, path)
        elif format == "onnx" and predictor:
            preprocess |= stored.method == FINETUNE
            difference, advice = heads.to_onnx_with_head(net, stored, predictor, path, preprocess)
        elif format == "onnx":
            difference, advice = to_onnx(net, stored, path, preprocess=preprocess)
        elif predictor:
            difference, advice = heads.write_with_head(format, net, stored, predictor, path)
        else:
            difference, advice = formats.WRITERS[format](net, stored, path)
        if not difference <= TOLERANCE:
            raise TrainingError(
                f"The {format} export differs from the source by {difference:.1e}, so nothing was "
                f"written. That format may be unable to express this {stored.spec.architecture}."
            )
        if format in formats.FOLDERS:
            write_model_card(path, net, stored, predictor.outputs if predictor else None, model)
        if format in formats.FOLDERS and (shared := seen.for_sharing()):
            shared.save(path)
    if storage.is_url(output.path):  # which other tools cannot open
        advice = f"Download it as {output.path.name}. {advice.replace('PATH', output.path.name)}"
    else:
        advice = advice.replace("PATH", str(output.path))
    advice += note
    is_tiled = bool(predictor and predictor.network and predictor.outputs.task == "segmentation")
    return Export(output.path, stored.spec, stored.network, difference, advice, is_tiled)


def _note_on_head(model: Model, method: str | None) -> str:
    """For a MODEL that is no PREDICTOR, though it may have been trained with a head."""
    if method == FINETUNE and storage.is_folder(folder := storage.as_path(model)):
        refuse_unfinished(folder)
    if method not in (FINETUNE, LINEAR):
        return ""
    return "\nThis is the backbone alone. For its head too, export the folder of the finished run."
